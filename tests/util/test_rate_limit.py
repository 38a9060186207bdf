import types

import pytest

from nbcancel._util.rate_limit import RateLimit


@pytest.fixture
def clock():
    return types.SimpleNamespace(now=0.0)


@pytest.fixture
def limit(clock):
    return RateLimit(per_second=10, burst=40, clock=lambda: clock.now)


def test_only_what_exceeds_the_burst_is_waited_for(limit):
    limit.charge(40)
    assert limit.delay == 0
    limit.charge(25)
    assert limit.delay == 2.5


def test_time_pays_the_debt(limit, clock):
    limit.charge(70)
    clock.now = 2
    assert limit.delay == 1
    clock.now = 5
    assert limit.delay == 0


def test_a_long_rest_earns_one_burst_at_most(limit, clock):
    limit.charge(40)
    clock.now = 1000
    limit.charge(50)
    assert limit.delay == 1


@pytest.mark.parametrize(("allowance", "delay"), [((), 1), ((10,), 4), ((500,), 1)])
def test_a_reset_forgets_the_debt(limit, allowance, delay):
    limit.charge(1000)
    limit.reset(*allowance)
    limit.charge(50)
    assert limit.delay == delay


def test_without_a_burst_each_charge_is_waited_for(clock):
    limit = RateLimit(per_second=1, clock=lambda: clock.now)
    assert limit.delay == 0
    limit.charge(1)
    assert limit.delay == 1
