"""What a notebook sets outside its variables holds after each restart, and both ways of a step."""

import importlib.util

import pytest

from tests.harness.kernel import Kernel
from tests.variables.state.ways import WAYS, outcome, outcomes, write_files

FILES = {
    "helpers.py": """
import dataclasses, enum, functools, logging, threading, time, types
RATE, OLD, STAMP = 1, 1, time.time_ns()
CFG = types.SimpleNamespace(lr=0.1)
FEATURES, LOCK, MISSING = [], threading.Lock(), object()
log = logging.getLogger(__name__)
def feature(fn): FEATURES.append(fn); return fn
def build(): return RATE, CFG.lr, [fn() for fn in FEATURES]
def default(cfg=CFG, other=MISSING): return cfg.lr, other is MISSING
def version(): return 1
def counted(fn):
    calls = 0
    @functools.wraps(fn)
    def wrapper():
        nonlocal calls
        calls += 1
        return calls
    return wrapper
@counted
def count(): pass
class Model:
    kinds, depth = {}, 2
    def __init_subclass__(cls): Model.kinds[cls.__name__] = cls
    def size(self): return self.depth
class Small(Model): pass
class Guarded:
    def __init__(self): self.lock, self.items = threading.RLock(), []
GUARDED = Guarded()
class Color(enum.Enum): RED = 1
@dataclasses.dataclass
class Row:
    tags: list = dataclasses.field(default_factory=list)
@functools.singledispatch
def show(value): return 'anything'
""",
    "project/__init__.py": "from . import config, model",
    "project/config.py": "SIZES = {'batch': 1}",
    "project/model.py": "from .config import SIZES\ndef batch(): return SIZES['batch']",
    "edited.py": "import threading\nLOCK = threading.Lock()\nclass C:\n    def g(self): return 1",
    "removed.py": "TEXT = open('data.txt').read()\ndef f(): return TEXT",
    "data.txt": "data",
    "site-packages/unknown/__init__.py": """
_scale, _is_started, _calls, LIMIT = 1, False, 0, 10
ODD = {'': []}
OPTIONS, PATHS, HOOKS = {'digits': 2}, ['a'], {}
class Settings:
    def __init__(self): self.level = 0
settings = Settings()
def set_scale(scale):
    global _scale
    _scale = scale
def configure(**options): OPTIONS.update(options)
def set_level(level): settings.level = level
def register(fn): HOOKS[fn.__name__] = fn
def scaled(x):
    global _is_started, _calls, _engine
    if not _is_started:
        _engine, _is_started = abs, True
    _calls += 1
    return _engine(x) * _scale
""",
}

LIGHT = {
    "globals": (
        "import helpers\nfrom helpers import CFG\nhelpers.RATE, CFG.lr = 3, 0.5\ndel helpers.OLD\n"
        "@helpers.feature\ndef seven(): return 7\nstamp = helpers.STAMP",
        "helpers.build(), hasattr(helpers, 'OLD'), helpers.STAMP == stamp",
    ),
    "identity": (
        "color, row = helpers.Color.RED, helpers.Row()\nfrom helpers import MISSING",
        "CFG is helpers.CFG, helpers.FEATURES[0] is seven, helpers.default(other=MISSING), "
        "color is helpers.Color.RED, row == helpers.Row()",
    ),
    "classes": (
        "helpers.Model.depth = 5\nclass Large(helpers.Model): pass",
        "helpers.Small().size(), [*helpers.Model.kinds], helpers.Model.kinds['Large'] is Large",
    ),
    "closures": ("helpers.count(); helpers.count()", "helpers.count()"),
    "locks": ("helpers.GUARDED.items.append(1)", "helpers.GUARDED.items"),
    "patches": (
        "first = helpers.version\nhelpers.version = lambda: first() + 10",
        "helpers.version()",
    ),
    "dispatch": ("@helpers.show.register\ndef _(value: int): return 'int'", "helpers.show(1)"),
    "package": (
        "import project\nproject.config.SIZES['batch'] = 8\nfrom project.model import batch",
        "batch()",
    ),
    "edited file": (
        "import edited\nc = edited.C()\nopen('edited.py', 'w').write('raise SystemExit')",
        "c.g(), edited.C().g(), isinstance(c, edited.C)",
    ),
    "removed files": (
        "import os, removed\nos.remove('removed.py'); os.remove('data.txt')",
        "removed.f()",
    ),
    "limits": (
        "import csv, sys\nsys.setrecursionlimit(4321); sys.set_int_max_str_digits(9999)\n"
        "csv.field_size_limit(10**6)",
        "sys.getrecursionlimit(), sys.get_int_max_str_digits(), csv.field_size_limit()",
    ),
    "decimal": (
        "import decimal\ndecimal.setcontext(decimal.Context(50, decimal.ROUND_UP))",
        "decimal.Decimal(1) / 3",
    ),
    "locale": (
        "import locale\nlocale.setlocale(locale.LC_NUMERIC, 'C.utf8')",
        "locale.setlocale(locale.LC_NUMERIC)",
    ),
    "time zone": (
        "import time\nos.environ['TZ'] = 'EST5'; time.tzset()",
        "time.localtime(0).tm_hour",
    ),
    "warnings": (
        "import warnings\nclass Mine(UserWarning): pass\nwarnings.simplefilter('error', Mine)",
        "warnings.warn('now an error', Mine)",
    ),
    "logging": (
        "import io, logging\nlogging.basicConfig(filename='run.log', filemode='w', level='INFO')\n"
        "text = io.StringIO(); helpers.log.addHandler(logging.StreamHandler(text))\n"
        "helpers.log.info('one')",
        "helpers.log.info('two'), open('run.log').read(), text.getvalue()",
    ),
    "numpy": (
        "import numpy as np\ndigits = 1\nnp.seterr(under='raise'); np.random.seed(3)\n"
        "np.set_printoptions(formatter={'float': lambda x: f'{x:.{digits}f}!'})",
        "np.array([0.25]), np.geterr(), np.random.rand()",
    ),
    "pandas": (
        "import pandas as pd\npd.set_option('display.max_rows', 7, 'compute.use_numexpr', False)",
        "pd.get_option('display.max_rows'), pd.get_option('compute.use_numexpr')",
    ),
    "sklearn": (
        "import sklearn\nsklearn.set_config(transform_output='pandas')",
        "sklearn.get_config()['transform_output']",
    ),
    "matplotlib": (
        "import matplotlib\nfrom matplotlib import rcParams\nmatplotlib.rc('lines', linewidth=7)",
        "rcParams['lines.linewidth'], rcParams is matplotlib.rcParams",
    ),
    "assigned on a class": (
        "pd.DataFrame.doubled = lambda self: self * 2",
        "pd.DataFrame([1]).doubled().sum().item()",
    ),
    "assigned over a native function": (
        "import math\nfloor = math.floor\n"
        "def patch(): math.floor = lambda x: floor(x) + 100\npatch()",
        "math.floor(1.5)",
    ),
    "accessor": (
        "@pd.api.extensions.register_series_accessor('mine')\n"
        "class Accessor:\n    def __init__(self, series): self.size = len(series)",
        "pd.Series([1, 2]).mine.size",
    ),
    "added by another library": (
        "import tqdm\ntqdm.tqdm.pandas(disable=True)",
        "pd.Series([1]).progress_apply(str).tolist()",
    ),
    "unknown library": (
        "sys.path.append(os.path.abspath('site-packages'))\nimport unknown\nunknown.scaled(1)\n"
        "unknown.set_scale(3); unknown.configure(digits=5, extra=1); unknown.set_level(2)\n"
        "unknown.LIMIT = None; unknown.PATHS.append('b'); unknown.register(seven)",
        "unknown.scaled(2), unknown.OPTIONS, unknown.settings.level, unknown.LIMIT, "
        "unknown.PATHS, unknown.HOOKS == {'seven': seven}",
    ),
    "replaced memmap": (
        "np.save('a.npy', [1, 2]); mapped = np.load('a.npy', 'r')\n"
        "np.save('b.npy', [8, 9]); os.replace('b.npy', 'a.npy')",
        "mapped.tolist()",
    ),
}

HEAVY = {
    "polars": (
        "import polars as pl\npl.Config(float_precision=1, tbl_rows=2)",
        "pl.Series([0.25] * 5)",
    ),
    "torch": (
        "import torch\ntorch.set_default_dtype(torch.float64); torch.set_grad_enabled(False)\n"
        "torch.use_deterministic_algorithms(True); torch.backends.cudnn.benchmark = True\n"
        "torch.manual_seed(1); torch.set_printoptions(precision=9)",
        "torch.rand(2), torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled(), "
        "torch.backends.cudnn.benchmark",
    ),
    "jax": (
        "import jax\njax.config.update('jax_enable_x64', True)",
        "jax.numpy.array([2**40 + 5]).tolist()",
    ),
    "keras": (
        "import keras\nkeras.utils.set_random_seed(1); keras.random.normal([1])\n"
        "keras.mixed_precision.set_global_policy('mixed_float16'); keras.config.set_epsilon(0.1)",
        "keras.layers.Dense(1).compute_dtype, keras.config.epsilon(), "
        "keras.random.normal([1]).numpy()",
    ),
    "tensorflow": (
        "import tensorflow as tf\ntf.random.set_seed(5); tf.random.uniform([1])\n"
        "tf.config.experimental.enable_op_determinism(); tf.config.run_functions_eagerly(True)",
        "tf.random.uniform([2]).numpy(), tf.config.functions_run_eagerly()",
    ),
}
NOTEBOOKS = {"light": LIGHT, "heavy": HEAVY}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Each notebook is run once for each way."""
    known = {}

    def results(notebook, way):
        if (notebook, way) not in known:
            folder, cases = tmp_path_factory.mktemp("state"), NOTEBOOKS[notebook]
            write_files(folder, FILES)
            with Kernel(folder, load=way != "stock") as kernel:
                known[notebook, way] = outcomes(kernel, cases, way)
        return known[notebook, way]

    return results


def check(results, notebook, way, case):
    needed = {"polars"} if way == "snapshot" else set()
    for module in needed | (HEAVY.keys() if notebook == "heavy" else set()):
        if not importlib.util.find_spec(module):
            pytest.skip(f"needs {module}")
    expected = results(notebook, "stock")[case]
    assert case == "warnings" or "Error" not in expected
    assert results(notebook, way)[case] == expected


@pytest.mark.parametrize("case", LIGHT)
@pytest.mark.parametrize("way", WAYS)
def test_modules_and_settings(results, way, case):
    check(results, "light", way, case)


@pytest.mark.parametrize("case", HEAVY)
@pytest.mark.parametrize("way", ["thread", "deep", "to a step", "from a step"])
def test_frameworks(results, way, case):
    check(results, "heavy", way, case)


def test_calls_get_them_too(kernel):
    write_files(kernel.folder, FILES)
    for name in ("globals", "decimal"):
        kernel.run(LIGHT[name][0])
    kernel.run("import nbcancel; session = nbcancel.get_session()")
    work = "lambda _=0: (helpers.build(), str(decimal.Decimal(1) / 3))"
    expected = outcome(kernel, f"({work})()")
    assert outcome(kernel, f"session.run({work}, device='cpu')") == expected
    assert (
        outcome(kernel, f"{{*map(repr, session.map({work}, range(40)))}}")
        == repr({expected.strip()}) + "\n"
    )
