import ast
import concurrent.futures
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import nbcancel

PACKAGE = Path(nbcancel.__file__).parent
MAY_IMPORT = {
    "core": [],
    "adapters": ["core"],
    "variables": ["adapters", "core"],
    "devices": ["variables", "adapters", "core"],
    "kernel": ["devices", "variables", "adapters", "core"],
    "widgets": ["kernel", "core"],
    "extension": ["widgets", "kernel", "devices", "variables", "adapters", "core"],
}


def test_the_public_names():
    assert set(nbcancel.__all__) == {
        *("Session", "Step", "PartialRun", "get_session", "CancellationManager", "context"),
        *("checkpoint", "shield", "timeout", "track", "Queue", "on_reset"),
        *("Adapter", "register_adapter"),
        *("Cancelled", "StepCancelled", "DeadlineExceeded", "DeviceLost", "SessionClosed"),
    }
    assert all(hasattr(nbcancel, name) for name in nbcancel.__all__)


@pytest.mark.parametrize(
    ("error", "base"),
    [
        (nbcancel.Cancelled, KeyboardInterrupt),
        (nbcancel.StepCancelled, concurrent.futures.CancelledError),
        (nbcancel.DeadlineExceeded, TimeoutError),
        (nbcancel.DeviceLost, RuntimeError),
        (nbcancel.SessionClosed, RuntimeError),
    ],
)
def test_errors_have_their_bases_and_travel(error, base):
    assert error.__bases__ == (base,)
    assert type(pickle.loads(pickle.dumps(error("why")))) is error


def test_importing_is_light():
    script = "from nbcancel import *; import sys; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"IPython", "ipykernel", "numpy", "asyncio", "psutil", "cloudpickle"} & set(modules)


def test_get_session_outside_a_notebook_says_what_to_do():
    with pytest.raises(RuntimeError, match="%load_ext nbcancel"):
        nbcancel.get_session()


def runtime_imports(node):
    if isinstance(node, ast.ImportFrom):
        yield node
    if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from runtime_imports(child)


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_point_down_the_layers(layer):
    for path in (PACKAGE / layer).rglob("*.py"):
        depth = len(path.relative_to(PACKAGE).parts)
        for node in runtime_imports(ast.parse(path.read_text())):
            if node.level == depth:
                target = (node.module or node.names[0].name).split(".")[0]
                assert target in (layer, "__version__", *MAY_IMPORT[layer]), (
                    f"{path.name} imports {target}"
                )
