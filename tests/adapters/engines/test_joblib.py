import pytest

from tests.harness.waiting import is_alive


@pytest.fixture(scope="module")
def host(shared_kernels, tmp_path_factory):
    """One folder for all cases, as joblib's workers outlive each and keep their folder."""
    pytest.importorskip("sklearn")
    host = shared_kernels("ipykernel7")
    host.enter(tmp_path_factory.mktemp("joblib"))
    host.run("from joblib import Parallel, delayed")
    return host


@pytest.mark.parametrize("backend", ["loky", "threading", "multiprocessing"])
def test_a_call_is_aborted_and_the_next_one_works(host, backend):
    a, b, late = (f"{backend}-{name}" for name in "abc")
    parallel = f"Parallel(2, {backend!r})"
    host.stop(f"{parallel}(map(delayed(spin), {[a, b, late]}))", a, b)
    ended = host.marked(f"{a}-ended") if backend == "threading" else not is_alive(host.pid(a))
    assert ended and not host.marked(late)
    host.run(f"assert {parallel}(map(delayed(abs), [-1, -2])) == [1, 2]")


def test_a_suspended_generator_of_results_is_aborted(host):
    host.stop(
        "lazy = Parallel(2, return_as='generator')(map(delayed(spin), 'xyz')); spin('cell')",
        *("x", "y", "cell"),
    )
    assert not is_alive(host.pid("x"))


def test_scikit_learns_workers_end_even_if_they_hold_the_gil(host):
    host.run(
        """
        from sklearn.dummy import DummyClassifier
        from sklearn.model_selection import cross_val_score
        class Slow(DummyClassifier):
            def fit(self, X, y):
                hold_the_gil(f"fit{len(X)}")
        X, y = [[0]] * 9, [0, 1] * 4 + [0]
        """
    )
    host.stop("cross_val_score(Slow(), X, y, cv=2, n_jobs=2)", "fit4", "fit5")
    assert not is_alive(host.pid("fit4")) and not is_alive(host.pid("fit5"))
    host.run("assert len(cross_val_score(DummyClassifier(), X, y, cv=2, n_jobs=2)) == 2")
