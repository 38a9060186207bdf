"""Random notebooks give the same values with steps and recoveries as on a stock kernel."""

import random

import pytest

from tests.variables.state.ways import deep_reset, outcome, restart_from_a_thread, write_files

FILES = {
    "lab.py": """
RATE, SEEN = 1, {}
class Model:
    depth = 1
    def __init__(self): self.rate = RATE
def note(fn): SEEN[fn.__name__] = fn; return fn
def scale(x): return x * RATE * Model.depth
""",
    "site-packages/vendor.py": """
_factor, OPTIONS = 1, {'offset': 0}
def set_factor(factor):
    global _factor
    _factor = factor
def apply(x): return x * _factor + OPTIONS['offset']
""",
}
START = """
import decimal, logging, os, random, sys, numpy as np
sys.path.append(os.path.abspath('site-packages'))
import lab, vendor
from lab import SEEN
random.seed(0); np.random.seed(0); rng = np.random.default_rng(0); log = []
logging.basicConfig(filename=f'{NAME}.log', format='%(message)s')
"""
STATEMENTS = [
    "lab.RATE = {n}",
    "lab.Model.depth += {n}",
    "@lab.note\ndef f{n}(): return lab.RATE + {n}",
    "SEEN.pop('f{n}', None)",
    "lab.scale = (lambda inner: lambda x: inner(x) + {n})(lab.scale)",
    "lab.best = lab.Model()",
    "vendor.set_factor({n})",
    "vendor.OPTIONS['offset'] = {n}",
    "decimal.getcontext().prec = 5 + {n}",
    "np.set_printoptions(precision={n})",
    "np.extra = [{n}]",
    "logging.getLogger().setLevel({n} * 10)",
    "logging.warning('line {n}')",
    "random.seed({n})",
    "np.random.seed({n})",
    "log.append((random.random(), np.random.rand(), rng.random()))",
    "log.append((lab.scale(2), vendor.apply(3), str(decimal.Decimal(1) / 7)))",
]
END = """log, lab.scale(1), {name: f() for name, f in lab.SEEN.items()}, SEEN is lab.SEEN,
vars(getattr(lab, 'best', lab.Model())), vendor.apply(1), decimal.Decimal(2) / 3, np.array([1 / 3]),
getattr(np, 'extra', None), random.random(), np.random.rand(), open(f'{NAME}.log').read()"""


@pytest.mark.parametrize("seed", range(2))
def test_a_generated_notebook(start_kernel, seed):
    choose = random.Random(seed)
    stock, ours = start_kernel(load=False), start_kernel()
    write_files(ours.folder, FILES)
    for name, kernel in (("stock", stock), ("ours", ours)):
        kernel.run(f"NAME = {name!r}{START}")
    recoveries = dict(
        zip(choose.sample(range(5, 40), 2), (deep_reset, restart_from_a_thread), strict=True)
    )
    for number in range(40):
        lines = (line.format(n=choose.randint(1, 4)) for line in choose.sample(STATEMENTS, 2))
        cell = "\n".join(lines)
        stock.run(cell)
        told = ours.run(choose.choice(["", "%%step\n"]) + cell).stderr
        assert told == ""
        if number in recoveries:
            assert "Not kept" not in recoveries[number](ours).text
    expected = outcome(stock, END)
    assert expected.startswith("([")
    assert outcome(ours, END, choose.choice(["", "%%step\n"])) == expected
