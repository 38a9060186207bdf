"""Real frameworks on ``cpu``."""

import importlib.util
import os
import time

import psutil
import pytest

import nbcancel
from tests.devices import work
from tests.devices.support import pid_in, run_script, status
from tests.harness.waiting import wait_until


@pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="needs tensorflow")
def test_tensorflow_on_the_device_leaves_the_kernel_and_its_replacement_fit_to_run_it(tmp_path):
    out = run_script(
        tmp_path,
        """
        import multiprocessing, os, sys, nbcancel
        from tests.devices.support import wait_for_imports

        def add():
            import tensorflow.compat.v1 as tf
            with tf.Graph().as_default(), tf.Session() as graph_session:
                print(graph_session.run(tf.constant(30) + 7))

        with nbcancel.Session() as session:
            session.run(add, device="cpu")
            child = multiprocessing.get_context("fork").Process(target=add)
            child.start()
            child.join()
            wait_for_imports(session, "tensorflow")
            try:
                session.run(os._exit, 1, device="cpu")
            except nbcancel.DeviceLost:
                print(session.run(lambda: "tensorflow" in sys.modules, device="cpu"))
                session.run(add, device="cpu")
            print("tensorflow" in sys.modules)
        """,
    )
    assert out.split() == ["37", "37", "True", "37", "False"]


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs jax")
def test_a_jax_loop_that_burns_on_has_not_stopped_until_it_is_forced(session, tmp_path):
    def loop(start):
        import jax

        endless = jax.jit(lambda x: jax.lax.while_loop(lambda v: v < 2, jax.numpy.sin, x))
        endless(3.0).block_until_ready()
        work.mark(tmp_path / "started")
        endless(start).block_until_ready()

    step = session.submit(loop, 1.0, device="cpu")
    worker = psutil.Process(pid_in(tmp_path / "started"))
    before = worker.cpu_times().user
    wait_until(lambda: worker.cpu_times().user > before + 0.1)
    step.cancel()
    wait_until(lambda: step.notes)
    assert step.state == "cancelling"
    step.cancel(force=True)
    wait_until(step.cancelled)
    assert not worker.is_running()
    session.run(loop, 3.0, device="cpu")
    home = session.run(os.getpid, device="cpu")
    with pytest.raises(nbcancel.DeadlineExceeded):  # with JAX live but idle, no kill is needed
        session.run(time.sleep, 600, device="cpu", timeout=0.05)
    assert session.run(os.getpid, device="cpu") == home
    assert [name.lower() for name in status(session).runtimes] == ["jax"]
