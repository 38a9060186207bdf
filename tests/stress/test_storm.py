from tests.stress.storm import Storm


def test_a_short_storm(each_kernel):
    storm = Storm(each_kernel, f"short/{each_kernel.ipykernel}")
    before = storm.warm_up()
    storm.run(14)
    storm.check_vitals(before)
    storm.check_replies()
    assert all(storm.tally[kind] for kind in ("plain", "awaiting", "worker", "background"))
