"""Each notebook under Run All, with nobody pressing a button, and what its text claims."""

import re
from pathlib import Path

import nbformat
import pytest

from tests.harness.waiting import is_alive

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))
EXTRA_LIBRARIES = {
    "sklearn": "scikit-learn",
    "torch": "torch",
    "tensorflow": "tensorflow",
    "distributed": "distributed",
}

pytestmark = pytest.mark.timeout(500)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_is_stored_clean_says_what_it_needs_and_has_a_test(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in code)
    assert "widgets" not in notebook.metadata
    imported = re.findall(r"^(?:import|from) (\w+)", "\n".join(c.source for c in code), re.M)
    told = " ".join(re.findall(r"`pip install (.*?)`", notebook.cells[0].source)).split()
    assert set(told) == {EXTRA_LIBRARIES[name] for name in EXTRA_LIBRARIES.keys() & imported}
    assert f'run_all("{path.stem}"' in Path(__file__).read_text()


def test_tour(run_all):
    """Two of its cells end Run All by design. The browser's test runs those too."""
    notebook = run_all("tour", but=["pbkdf2_hmac", "string_at"])
    assert notebook["array_equal"].result == notebook["Polynomial.fit"].result
    assert notebook.start("string_at").wait().ename == "KernelCrashed"
    notebook.run("array_equal")


def test_timeouts(run_all):
    notebook = run_all("timeouts")
    assert notebook.value("sorted(scores)") == ["discriminant", "tree"]
    assert re.search("polynomial SVM: .* timed out after 5 s", notebook["scores = {}"].stdout)
    assert "by ending its cpu worker" in notebook["scores = {}"].stdout
    assert notebook["Queue()"].stdout.count("timed out after 200 ms") == 3
    assert notebook["samples.put"].result == "('malignant', 'benign')"


def test_pytorch(run_all):
    notebook = run_all("pytorch", needs=["torch"])
    assert "Time is up" in notebook["track("].stdout
    assert notebook.value("accuracy() == max(history) > 0.85")

    notebook.kernel.run("epochs = len(history); best['accuracy'] = 0")  # so that it prints
    training = notebook.start("track(").wait_for("epoch")
    notebook.kernel.stop()
    assert training.wait().ename == "Cancelled"
    notebook.run("load_state_dict")
    assert notebook.value("accuracy() == max(history[epochs:]) > 0.85")


def test_tensorflow(run_all):
    notebook = run_all("tensorflow", needs=["tensorflow"])
    assert "Time is up" in notebook["1_000_000"].stdout
    assert "The forks hung" in notebook["def try_noise"].stdout
    assert "TensorFlow will start afresh" in notebook["--deep"].stdout
    trained, scores = notebook.value("trained, with_noise")
    assert scores[0] == pytest.approx(trained, abs=0.01)
    assert 0.1 < scores[0.5] < scores[0] and trained > 0.8
    assert notebook.value("all(map(np.array_equal, model.get_weights(), weights))")


def test_background(run_all):
    notebook = run_all("background")
    assert notebook.value("list(forests), bool(forests[200] > 0.9)") == ([10, 30, 100, 200], True)
    notebook["--name forests"].wait_for("200 trees")
    states = notebook.value("{s.name: s.state for s in nbcancel.get_session().steps}")
    assert (states["forests"], states["svms"]) == ("done", "cancelled")
    assert notebook.value("0 < len(svms) < 1_000_000")


def test_cluster(run_all):
    notebook = run_all("cluster", needs=["distributed"])
    assert "2 Dask workers, keep-alive 10 min" in notebook["%devices connect"].stdout
    assert notebook.value("bool(model.gamma == 0.001 and model.score(X, y) > 0.99)")
    assert "by ending its cluster worker" in notebook["10**12"].stdout
    assert "The cluster has ended it" in notebook["crashing_client"].stdout
    assert not is_alive(notebook.value("orphan.pid"))
    assert re.search(r"cluster +ready", notebook["%devices"].stdout)
