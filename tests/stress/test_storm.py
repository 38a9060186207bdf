from tests.stress import vitals
from tests.stress.storm import Storm


def test_a_short_storm(each_kernel):
    storm = Storm(each_kernel, f"short/{each_kernel.ipykernel}")
    before = storm.warm_up()
    storm.run(14)
    storm.check_vitals(before)
    storm.check_replies()
    assert all(storm.tally[kind] for kind in ("plain", "awaiting", "worker", "background"))


def test_a_resume_keeps_nothing_of_a_background_step_and_large_output_goes_on(kernel):
    """The stacks of the threads that it loses are never freed. One is pyzmq's, not the user's."""
    kernel.run("import numpy as np, os, time\nbig = np.ones(10**7)\nprint('x' * 10**6)")
    before = vitals.measure(kernel)
    waits = "print(len(big))\nwhile not os.path.exists('go'):\n    time.sleep(0.01)"
    kernel.run(f"%%step --background\n{waits}").wait_for("10000000")
    stuck = kernel.start_stuck("sum(range(10**13))", stop_on_error=False)
    kernel.stop()
    kernel.stop_again()
    assert "rolled back" in stuck.wait().stderr and "Did not survive" not in stuck.stderr
    kernel.run("open('go', 'w').close()\n%wait")
    assert len(kernel.run("print('x' * 10**6)").stdout) == 10**6 + 1
    kernel.wait_until(lambda: vitals.measure(kernel).resident_mib < before.resident_mib + 50)


def test_a_salvage_is_freed_when_its_step_leaves_the_list(kernel):
    kernel.run("import gc, nbcancel, weakref\nsession = nbcancel.get_session()")
    stuck = kernel.start_stuck("sum(range(10**13))", stop_on_error=False)
    kernel.stop()
    kernel.stop_again()
    assert "rolled back" in stuck.wait().stderr
    kernel.run("salvage = weakref.ref(session.steps[-2].salvaged)")
    kernel.run("%reset_devices\nfor _ in range(1000): session.run(int)")
    assert kernel.value("gc.collect() >= 0 and salvage() is None")
