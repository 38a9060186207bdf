from tests.harness.cgroups import memory_limit
from tests.stress.storm import MEMORY_LIMIT, Storm
from tests.stress.workloads import WORKLOADS


def test_a_short_storm(each_kernel):
    with memory_limit(each_kernel.pid, MEMORY_LIMIT), each_kernel:
        storm = Storm(each_kernel, f"short/{each_kernel.ipykernel}")
        before = storm.warm_up()
        by_name = {workload.name: workload for workload in WORKLOADS}
        storm.play(by_name["gather"], "crash")
        storm.play(by_name["thread's result"], "memory kill")
        storm.run(14)
        storm.check_vitals(before)
        storm.check_replies()
    assert all(storm.tally[kind] for kind in ("plain", "awaiting", "worker", "background"))
