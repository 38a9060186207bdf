import pytest

from tests.harness.waiting import is_alive

# A cell that forks a pool names the task first, so that a worker has it by then.
FORK = "multiprocessing.get_context('fork')"


@pytest.mark.parametrize("task", ["spin", "hold_the_gil"])
def test_an_earlier_executor_loses_only_this_steps_tasks(host, task):
    host.run(f"{task}; pool = ProcessPoolExecutor(3, {FORK}); theirs = pool.submit(wait_for, 'go')")
    host.stop(
        f"""
        mine = [pool.submit({task}, f"task{{i}}") for i in range(12)]
        mark("submitted")
        concurrent.futures.wait(mine)
        """,
        "submitted",
        "task0",
        "task1",
    )
    assert host.marked("task0-ended", "task1-ended") == (task == "spin")
    assert is_alive(host.pid("task0")) == (task == "spin")
    host.run(
        """
        assert not theirs.done()
        mark("go")
        assert theirs.result() is None and list(pool.map(abs, [-1, -2, -3])) == [1, 2, 3]
        pool.shutdown()
        assert all(map(stopped, mine))
        assert not any(marked(f"task{i}") for i in range(2, 12))
        del pool, mine, theirs
        """
    )


@pytest.mark.parametrize("task", ["spin", "hold_the_gil"])
def test_an_earlier_pool_loses_only_this_steps_tasks(host, task):
    host.run(f"{task}; pool = {FORK}.Pool(3); theirs = pool.apply_async(wait_for, ['go'])")
    host.stop(
        f"""
        single = pool.apply_async({task}, ["single"])
        pool.map({task}, [f"task{{i}}" for i in range(12)], 1)
        """,
        "single",
        "task0",
    )
    host.run(
        """
        mark("go")
        assert theirs.get() is None and pool.map(abs, [-1, -2, -3]) == [1, 2, 3]
        pool.close(), pool.join()
        assert not single.successful() and not marked("task1")
        del pool, single, theirs
        """
    )


@pytest.mark.parametrize(
    "code",
    [
        f"with ProcessPoolExecutor(2, {FORK}) as pool: list(pool.map(spin, 'abcdef'))",
        f"pool = ProcessPoolExecutor(2, {FORK}); list(pool.map(spin, 'abcdef'))",
        f"pool = {FORK}.Pool(2); pool.map(spin, 'abcdef', 1)",
    ],
    ids=["with-executor", "executor", "pool"],
)
def test_the_steps_own_pool_ends(host, code):
    outcome = host.stop(code, "a", "b")
    assert host.marked("a-ended", "b-ended")
    assert not is_alive(host.pid("a")) and not is_alive(host.pid("b"))
    assert not host.marked("c")
    assert "Traceback" not in outcome.text


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_other_start_methods(notebook, method):
    notebook.run(
        f"context = multiprocessing.get_context({method!r}); pool = context.Pool(1)\n"
        "pool.apply(abs, [1])"
    )
    notebook.stop(
        """
        context.Process(target=os.system, args=(shell("own"),)).start()
        pool.apply(subprocess.call, (["sh", "-c", "exec " + shell("task")],))
        """,
        "own",
        "task",
    )
    assert not is_alive(notebook.pid("own")) and not is_alive(notebook.pid("task"))
    notebook.run("assert pool.apply(abs, [-1]) == 1; pool.terminate()")


def test_a_pool_that_ends_a_worker_in_mid_report_does_not_hang(notebook):
    notebook.run(
        """
        def dies_with_the_lock(name):
            frame = sys._getframe()
            while "outqueue" not in frame.f_locals:
                frame = frame.f_back
            lock = frame.f_locals["outqueue"]._wlock
            signal.signal(signal.SIGTERM, lambda *_: (lock.acquire(), mark("locked"), os._exit(0)))
            with nbcancel.shield():
                spin(name)

        def names():
            yield "task"
            wait_for("locked")  # the pool's own thread needs the lock next
        """
    )
    code = f"with {FORK}.Pool(1) as pool:\n    list(pool.imap(dies_with_the_lock, names()))"
    notebook.stop(code, "task")
    assert notebook.marked("locked")
