import io
import threading

import pytest
from tqdm import tqdm
from tqdm.notebook import tqdm as notebook_tqdm


@pytest.mark.parametrize("kind", [tqdm, notebook_tqdm])
def test_the_outermost_bar_is_the_steps_progress(session, kind):
    def work():
        seen = []
        for _ in kind(range(3), mininterval=0, miniters=1, file=io.StringIO()):
            for _ in kind(range(50), mininterval=0, file=io.StringIO()):
                pass
            seen.append(session.steps[-1].progress)
        return seen

    assert session.run(work) == [(0, 3), (1, 3), (2, 3)]
    assert session.steps[-1].progress == (3, 3)


def test_a_later_bar_takes_over_and_needs_no_total(session):
    def work():
        list(tqdm(range(3), file=io.StringIO()))
        with tqdm(file=io.StringIO()) as bar:
            bar.update(5)

    session.run(work)
    assert session.steps[-1].progress == (5, None)


def test_each_step_shows_its_own_bar_even_from_a_thread(session):
    def work(count):
        thread = threading.Thread(target=lambda: list(tqdm(range(count), file=io.StringIO())))
        thread.start()
        thread.join()

    steps = [session.submit(work, count) for count in (2, 4)]
    assert [step.result() or step.progress for step in steps] == [(2, 2), (4, 4)]


def test_a_disabled_bar_shows_nothing(session):
    assert session.run(lambda: list(tqdm(range(2), disable=True))) == [0, 1]
    assert session.steps[-1].progress is None
