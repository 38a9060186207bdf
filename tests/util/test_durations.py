import datetime

import pytest

from nbcancel._util.durations import format_duration, parse_duration, parse_timeout


@pytest.mark.parametrize(
    ("duration", "seconds"),
    [
        (30, 30),
        ("30", 30),
        ("1.5s", 1.5),
        (" 500 ms ", 0.5),
        ("2m", 120),
        ("2 Min", 120),
        ("1h30m", 5400),
        ("1 hour 5 seconds", 3605),
        ("1e-2", 0.01),
        (datetime.timedelta(minutes=1), 60),
    ],
)
def test_durations_as_people_type_them(duration, seconds):
    assert parse_duration(duration) == pytest.approx(seconds)


@pytest.mark.parametrize("duration", ["", "soon", "5 parsecs", "1h30", "1,5s", float("nan")])
def test_an_unreadable_duration_is_named(duration):
    with pytest.raises(ValueError, match=f"cannot read the duration {duration!r}"):
        parse_duration(duration)


@pytest.mark.parametrize("duration", [-1, "-1", "-2m"])
def test_a_negative_duration_is_refused(duration):
    with pytest.raises(ValueError, match="negative"):
        parse_duration(duration)


@pytest.mark.parametrize("duration", [True, [1]])
def test_other_types_are_refused(duration):
    with pytest.raises(TypeError, match="not a duration"):
        parse_duration(duration)


@pytest.mark.parametrize("never", [None, 0, "0s", float("inf")])
def test_zero_means_never(never):
    assert parse_timeout(never) is None


@pytest.mark.parametrize("text", ["10 ms", "1.5 s", "2 min", "1 h 30 min 5 s"])
def test_a_formatted_duration_reads_back(text):
    assert format_duration(parse_duration(text)) == text
