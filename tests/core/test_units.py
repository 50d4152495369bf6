import pytest

from fetchsafe.core.units import human_duration, human_size, parse_rate, parse_size, part_of


@pytest.mark.parametrize(("size", "text"), [(0, "0 B"), (999, "999 B"), (999_960, "1.0 MB"), (4.7e9, "4.7 GB")])
def test_sizes_are_shown_in_decimal_units(size, text):
    assert human_size(size) == text


def test_a_part_never_reads_as_the_whole():
    assert part_of(3_100_000_000, 4_700_000_000) == "3.1 of 4.7 GB"
    assert part_of(135, 4_700_000_000) == "135 B of 4.7 GB"
    assert part_of(4_699_999_999, 4_700_000_000) == "4,699,999,999 of 4,700,000,000 bytes"


def test_durations_are_shown_in_hours_minutes_and_seconds():
    assert list(map(human_duration, (0.42, 59.6, 3725))) == ["0.4 s", "1 min 00 s", "1 h 02 min"]


@pytest.mark.parametrize(
    ("text", "rate"), [("5M", 5 << 20), (" 1.5 MiB/s", 3 << 19), ("800kb", 819_200), ("2048", 2048)]
)
def test_rates_are_parsed_with_binary_multiples(text, rate):
    assert parse_rate(text) == rate


@pytest.mark.parametrize("text", ["", "fast", "-1M", "5X", "1e9", "5"])
def test_a_rate_that_is_malformed_or_too_low_is_refused(text):
    with pytest.raises(ValueError, match="not a rate"):
        parse_rate(text)


def test_sizes_are_decimal_unless_written_as_binary():
    assert [parse_size(text) for text in ("2TB", " 1.5 g", "2GiB", "4096")] == [2 * 10**12, 15 * 10**8, 2**31, 4096]
    for text in ("", "5", "-1G", "1,5G", "lots"):
        with pytest.raises(ValueError, match="not a size"):
            parse_size(text)
