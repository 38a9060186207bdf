"""Each case runs twice in a real kernel, with and without ``%%step``, and must print the same.

Cells are separated by ``---``. Those that start with ``# step`` are the ones that move.
"""

import re
import textwrap

import pytest

CASES = {
    "aliases_and_containers": """
        a = [1]; b = a; box = {'k': (a, {2})}; d = {'x': 1, 'y': 2}; d2 = d
        ---
        # step
        a += [2]; box['k'][1].add(3); del d['x']; d['x'] = a; fresh = [a, a]
        ---
        print(b, box, d2, a is b, d2['x'] is b, fresh[0] is fresh[1] is b)
    """,
    "standard_containers": """
        import collections as c, array, types, io, random
        all_ = [c.deque([1], 2), c.OrderedDict(a=1, b=2), c.Counter('ab'), c.defaultdict(lambda: 7),
                bytearray(b'ab'), array.array('i', [1]), types.SimpleNamespace(a=1), io.BytesIO(),
                c.ChainMap({}, {'a': 1}), c.UserList([1])]
        old = list(all_); rng = rng2 = random.Random(1); it = it2 = iter([1, 2, 3])
        ---
        # step
        q, o, n, dd, ba, ar, ns, f, cm, ul = all_
        q.extend([2, 3]); o.move_to_end('a'); n.update('bb'); dd['z']; ba += b'c'; ar.append(2)
        del ns.a; ns.b = 2; f.write(b'hi'); cm['b'] = 2; ul.append(2); rng.random(); next(it)
        ---
        print(old[:3], dict(old[3]), old[4:7], old[7].getvalue(), old[8:], rng2.random(), next(it2))
        print([x is y for x, y in zip(old, all_)], q is old[0])
    """,
    "cycles_and_depth": """
        class Node:
            def __init__(self, next=None): self.next = next
        ring = Node(); ring.next = Node(ring); loop = []; loop.append(loop); keys = {ring: 1}
        ---
        # step
        ring.next.next = Node(ring); loop.append((loop,)); keys[ring.next] = 2
        ---
        print(ring.next.next.next is ring, loop[1][0] is loop, keys[ring], keys[ring.next])
    """,
    "array_views": """
        import numpy as np
        a = np.arange(12.).reshape(3, 4); row = a[1]; column = a[:, 2]; back = a[::-1].T
        f = np.asfortranarray(a); unseen = a[2]; frozen = np.ones(2); frozen.flags.writeable = False
        ---
        # step
        row += 100; print(a, column, back); column[:] = -1; corner = a[:2, :2]; f *= 2
        new = np.zeros(4); part = new[1:]; print(frozen.flags.writeable, f.flags.f_contiguous)
        own = np.arange(3)
        ---
        corner[0, 0] = 55; part[0] = 1; own.resize(5, refcheck=False)
        print(a, unseen, back, new, f, corner.base is a.base, own)
    """,
    "array_kinds": """
        import numpy as np
        o = np.array([[1], 'a', None], dtype=object); tail = o[1:]; first = o[0]
        s = np.zeros(2, dtype=[('a', 'i4'), ('b', 'U3')]); field = s['a']
        t = np.array(['2020-01-01'], 'M8[D]'); m = np.ma.array([1, 2, 3]); z = np.array(1.0)
        r = np.rec.array([(1, 2.)], names='p,q'); e = np.empty((0, 3)); g = np.random.default_rng(0)
        shaped = np.arange(4); old = [o, s, t, m, z, r, e, g, shaped]
        ---
        # step
        tail[0] = 'b'; print(o); o[0].append(2); s[1] = (5, 'xy'); t += 1; m[1] = np.ma.masked
        z += 1; r.p += 1; g.random(); shaped.shape = (2, 2); later = t[:1]; e2 = e; m2 = m * 2
        ---
        print(old[:7], old[7].random(), old[8], tail, first, field, later, e2 is e, m2)
    """,
    "large_array_is_never_stale": """
        import numpy as np
        a = np.zeros(1_000_000); b = a
        ---
        # step
        a[3] = 1; print(a.sum())
        ---
        a[-1] = 10
        ---
        # step
        print(a.sum()); a[500_000] = 100
        ---
        a[3] = 0
        ---
        # step
        print(a.sum())
        ---
        print(b.sum()); del a, b; a = np.ones(1_000_000)
        ---
        # step
        print(a.sum())
    """,
    "mapped_file": """
        import numpy as np
        m = np.memmap('data.bin', 'f8', 'w+', shape=(6,)); half = m[3:]
        ---
        # step
        half[:] = 2; half.flush(); again = m[1:]; doubled = m * 2
        ---
        again[0] = 1; print(m, type(again).__name__, doubled)
    """,
    "pandas": """
        import numpy as np, pandas as pd
        df = pd.DataFrame({'a': [3, 1, 2], 't': list('xyz'), 'w': pd.date_range('2020', periods=3)})
        df['c'] = df.t.astype('category'); df['n'] = pd.array([1, None, 3])
        alias = df; box = [df]; before = df['a']; low = 1; series = s2 = pd.Series([1., None])
        ---
        # step
        df['b'] = df.a * 2; df.loc[0, 'a'] = 30; df.loc[1, 't'] = 'q'; df.index.name = 'i'
        df.loc[1, 'n'] = 2; df.loc[0, 'c'] = 'y'; df.attrs['k'] = 1
        print(df.query('a > @low')); column = df['b']; series.fillna(0, inplace=True)
        series.name = 'named'; groups = df.groupby('t'); multi = df.set_index(['t', 'a'])
        ---
        column.iloc[0] = -5; print(alias, box[0] is df, before, column, s2, alias.attrs, multi)
        print(groups.a.sum())
        ---
        # step
        df.sort_values('a', inplace=True); df.drop(columns='w', inplace=True); del df['c']
        df.columns = [name.upper() for name in df.columns]; df.loc[7] = [1, 'k', 1, 1]
        ---
        print(alias, alias.dtypes, column, before)
    """,
    "pandas_copy_on_write": """
        import pandas as pd
        df = pd.DataFrame({'a': [1., 2.], 'b': [3., 4.]}); alone = pd.DataFrame({'a': [1., 2.]})
        ---
        # step
        head = df[:1]; index = pd.Index(alone['a'])
        ---
        df.iloc[0, 0] = 9; alone.iloc[0, 0] = 8; print(head, df, index); tail = df[1:]
        ---
        # step
        tail.iloc[0, 0] = 7
        ---
        print(df, tail)
    """,
    "scikit_learn": """
        import numpy as np, scipy.sparse
        from sklearn.ensemble import RandomForestClassifier
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import StandardScaler
        X = np.random.default_rng(0).random((30, 3)); y = X[:, 0] > 0.5
        forest = RandomForestClassifier(3, random_state=0, warm_start=True)
        models = {'p': make_pipeline(StandardScaler(), forest)}
        sparse = s2 = scipy.sparse.csr_matrix(np.eye(2))
        ---
        # step
        models['p'].fit(X, y); sparse *= 3
        ---
        trees = forest.estimators_; first = trees[0]; print(models['p'].score(X, y), s2.toarray())
        ---
        # step
        forest.set_params(n_estimators=5).fit(X, y)
        ---
        print(len(trees), trees[0] is first, forest.predict_proba(X[:2]))
    """,
    "torch": """
        import torch
        torch.manual_seed(0)
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.linear = torch.nn.Linear(3, 2); self.norm = torch.nn.BatchNorm1d(2)
            def forward(self, x): return self.norm(self.linear(x)) * scale
        scale = 2; net = Net(); weight = net.linear.weight; x = torch.rand(4, 3); shared = x.numpy()
        optimizer = torch.optim.Adam(net.parameters(), 0.1)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        def train():
            optimizer.zero_grad(); loss = (net(x) - torch.rand(4, 2)).square().mean()
            loss.backward(); optimizer.step(); schedule.step()
            return loss
        ---
        # step
        x.mul_(2); print(shared[0]); loss = train(); row = x[1]; net.eval(); half = x.bfloat16()
        ---
        row.zero_(); print(weight, weight.grad, shared, loss.item(), net.training, half)
        print(train().item(), schedule.get_last_lr(), net.norm.running_mean)
        ---
        # step
        train(); net.double(); sparse = x.to_sparse(); out = torch.zeros(2); x.requires_grad_()
        ---
        print(weight, weight is net.linear.weight, torch.rand(1), sparse, x.requires_grad)
        torch.add(torch.ones(5), 1, out=out.resize_(0)); print(out)
        ---
        # step
        out.resize_(9).fill_(3)
        ---
        print(out)
    """,
    "classes": """
        import abc, dataclasses, enum, functools, typing
        class Base(abc.ABC):
            made = []
            count = 0
            def __init_subclass__(cls, *, tag): Base.made.append(tag)
            @abc.abstractmethod
            def f(self): ...
        class Kid(Base, tag='kid'):
            def f(self): return super().__repr__()[:13], K
            @functools.cached_property
            def lazy(self): return [K]
            @classmethod
            def make(cls): cls.count += 1; return cls()
        @dataclasses.dataclass(frozen=True, slots=True)
        class Point: x: int; y: list = dataclasses.field(default_factory=list)
        class Planet(enum.Enum):
            EARTH = (1, 2)
            def __init__(self, mass, radius): self.mass = mass
        class Mode(enum.IntFlag): R = 1; W = 2
        class Pair(typing.NamedTuple): a: int; b: int = 2
        class Row(typing.TypedDict): a: int
        T = typing.TypeVar('T')
        class Box(typing.Generic[T]): __slots__ = ('item', '__hidden')
        K = 1; p = Point(1); box = Box(); box.item = 1; method = Kid.f
        ---
        # step
        kid = Kid.make(); p.y.append(kid.lazy); q = dataclasses.replace(p, x=2); del box.item
        things = [Planet.EARTH, Planet.EARTH.mass, Mode.R | Mode.W, Pair(1), Row(a=1), Box[int]()]
        class Late(Base, tag='late'):
            __slots__ = ('v',)
            def f(self): return K
        class Color(enum.StrEnum): RED = 'r'
        late = Late(); late.v = Color.RED; Kid.extra = lambda self: K; print(Base.made)
        ---
        K = 5
        print(type(kid) is Kid, kid.f(), kid.extra(), Kid.count, Base.count, Base.made, p, q == p)
        print(things[:5], things[0] is Planet.EARTH, type(things[3]) is Pair, hasattr(box, 'item'))
        print(isinstance(late, Base), late.f(), late.v is Color('r'), Kid.f is method, late.v + '!')
        del Kid.extra
        ---
        # step
        print(hasattr(kid, 'extra'), type(late) is Late, isinstance(q, Point), list(Color))
        Base()
    """,
    "objects_pickled_by_name": """
        import typing
        class Missing:
            def __reduce__(self): return 'MISSING'
        MISSING = Missing(); P = typing.ParamSpec('P'); Id = typing.NewType('Id', int)
        ---
        # step
        found = [MISSING, P, Id]; Q = typing.ParamSpec('Q'); print(P, Id(1))
        ---
        print(found[0] is MISSING, found[1] is P, found[2] is Id, Q)
    """,
    "redefined_class": """
        class A:
            def f(self): return 1
        old = A()
        ---
        # step
        print(old.f())
        ---
        class A:
            def f(self): return 2
        ---
        # step
        new = A(); print(old.f(), new.f(), isinstance(old, A))
        ---
        print(isinstance(new, A), isinstance(old, A))
    """,
    "custom_pickling": """
        import threading
        class Client:
            def __init__(self): self.lock = threading.Lock(); self.calls = []; self.gone = 1
            def __getstate__(self): return {**vars(self), 'lock': None, 'calls': list(self.calls)}
        class Packed:
            def __init__(self, items): self.items = list(items)
            def __reduce__(self): return Packed, (tuple(self.items),)
        class Problem(Exception):
            def __init__(self, a, b): super().__init__(f'{a}-{b}'); self.a = a
        client = Client(); packed = Packed([1]); both = [client, packed]; problem = Problem(1, 2)
        ---
        # step
        client.calls.append(1); del client.gone; packed.items.append(2); problem.a = 3
        ---
        print(both[0].calls, hasattr(client, 'gone'), client.lock.locked(), both[1].items)
        print(problem, problem.a)
    """,
    "functions": """
        import functools, contextlib
        def counter():
            n = 0
            def up(): nonlocal n; n += 1
            return up, lambda: n
        up, read = counter(); total = 0; rate = 2; log = []
        def add(x, seen=[]):
            global total, made
            seen.append(x); total += helper(x); made = len(seen); log.append(x)
        helper = lambda x: x * rate
        @functools.lru_cache
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
        @functools.singledispatch
        def kind(x): return 'any'
        kind.register(int, lambda x: 'int')
        @contextlib.contextmanager
        def scope(): yield rate
        bound = functools.partial(add, 1)
        ---
        # step
        up(); add(3); bound(); add.tag = 't'; print(read(), fib(20), kind(1), kind(''))
        with scope() as got: print(got)
        def later(): return rate
        ---
        rate = 10; add(1); print(read(), total, made, log, add.tag, later(), later.__module__)
        import inspect; print(inspect.getsource(later))
    """,
    "names_at_run_time": """
        import pickle
        a1, a2, hidden, only_here = 1, 2, 3, 4; text = 'hidden * 2'
        class Saved: pass
        blob = pickle.dumps(Saved())
        def look(name): return globals()[name]
        ---
        # step
        print(eval('a1 + 1'), type(pickle.loads(blob)).__name__)
        ---
        # step
        print(eval(text), eval('a' + str(2)))
        ---
        # step
        print(look('a' + '2')); globals()['made' + '1'] = 5; exec('made2 = a1')
        ---
        # step
        !echo $only_here {a1 + a2}
        ---
        print(made1, made2)
    """,
    "deleted_names": """
        x = 1; y = [2]; z = 3
        ---
        # step
        print(x); del y; w = 4
        if x == 2: z = 0
        ---
        print('y' in dir(), z); del x, w
        ---
        # step
        print('w' in globals())
        ---
        # step
        x
        ---
        # step
        del never_bound
    """,
    "imports": """
        import xml.dom.minidom, os.path as osp
        from math import *
        ---
        # step
        print(xml.dom.minidom.parseString('<a/>').firstChild.tagName, osp.basename('a/b'), pi)
        import xml.sax.saxutils, wave as w
        from fractions import Fraction
        from statistics import *
        with open('note.txt', 'w') as file: file.write('hi')
        ---
        print(xml.sax.saxutils.escape('<'), w.__name__, Fraction(1, 2), mean([1]))
        print(file.closed, file.name)
        ---
        # step
        print(file.closed); file.write('more')
    """,
    "error_keeps_the_changes": """
        done = []
        class Mine(ValueError):
            def __init__(self, code, *, why): super().__init__(f'{code}: {why}')
        ---
        # step
        done.append(1); reached = True
        raise Mine(3, why='because')
        ---
        import sys; print(done, reached, type(sys.last_value) is Mine)
    """,
    "process_state": """
        import os, sys
        start = os.getcwd(); os.makedirs('sub/lib', exist_ok=True); os.chdir('sub')
        os.environ['NB_ONE'] = '1'; os.environ['NB_GONE'] = '1'; sys.path.append('/nowhere/a')
        ---
        # step
        print(os.path.basename(os.getcwd()), os.environ['NB_ONE'], sys.path[-1])
        os.chdir('lib'); os.environ['NB_TWO'] = '2'; del os.environ['NB_GONE']
        sys.path.append('/nowhere/b')
        ---
        print(os.path.basename(os.getcwd()), os.environ['NB_TWO'], 'NB_GONE' in os.environ)
        print(sys.path[-2:]); del sys.path[-2:], os.environ['NB_ONE'], os.environ['NB_TWO']
        os.chdir(start)
        ---
        # step
        print(os.getcwd() == start, 'NB_ONE' in os.environ, 'NB_TWO' in os.environ)
    """,
    "random_states": """
        import random, numpy as np
        random.seed(1); np.random.seed(2)
        ---
        # step
        print(random.random(), np.random.randn())
        ---
        print(random.random(), np.random.randn())
        ---
        # step
        np.random.seed(3); print(random.random())
        ---
        print(np.random.rand())
    """,
    "unpicklable_but_unused": """
        import threading
        lock = threading.Lock(); other = threading.Lock(); flag = False
        def maybe(): return lock.locked() if flag else 'skipped'
        ---
        # step
        print(maybe(), 'lock'); other = 1; print(other)
        ---
        print(lock.locked(), other)
    """,
    "polars": """
        import polars as pl
        df = alias = pl.DataFrame({'a': [1, 2]})
        ---
        # step
        df[0, 'a'] = 5; out = df.with_columns(b=pl.col('a') * 2)
        ---
        print(alias.rows(), out.rows())
    """,
    "resident_shares_a_variable": """
        import threading
        log = alias = []
        class Trainer:
            def __init__(self, log): self.lock = threading.Lock(); self.log = log; self.w = [0]
            def fit(self): self.w[0] += rate; self.log.append(len(self.log))
        rate = 1
        ---
        # step
        trainer = Trainer(log); trainer.fit(); weights = trainer.w
        ---
        log.append('kernel'); weights[0] += 10; rate = 100
        ---
        # step
        trainer.fit(); print(trainer.log is log, isinstance(trainer, Trainer))
        ---
        # step
        trainer.fit()
        ---
        print(alias, weights)
    """,
    # A pool's threads may drop a task while the reply is packed. Here, describing it does that.
    "a_function_that_a_resident_drops_keeps_its_globals": """
        import threading
        class Tasks:
            def __init__(self, *tasks): self.lock = threading.Lock(); self.tasks = [*tasks]
            def __repr__(self): self.tasks = []; return 'tasks'
        def task(): return rate
        rate = 1
        ---
        # step
        tasks = Tasks(task)
        ---
        rate = 2
        ---
        # step
        print(tasks.lock.locked(), task())
    """,
}
PLACE = re.compile(r"\S+\.py:\d+")  # of a warning
ENDS_IN_AN_ERROR = {"classes", "deleted_names", "imports", "error_keeps_the_changes"}


def transcript(kernel, cells, magic):
    kernel.run("%reset -f")
    ran = [kernel.attempt(cell.replace("# step\n", magic)) for cell in cells]
    return [
        (cell.stdout, PLACE.sub("", cell.stderr), cell.result, cell.ename, cell.evalue)
        for cell in ran
    ]


@pytest.mark.parametrize("name", CASES)
def test_a_step_does_what_a_plain_cell_does(shared_kernel, name):
    cells = textwrap.dedent(CASES[name]).strip().split("\n---\n")
    plain = transcript(shared_kernel, cells, "")
    assert any(output[3] for output in plain) == (name in ENDS_IN_AN_ERROR), plain
    assert transcript(shared_kernel, cells, "%%step\n") == plain
