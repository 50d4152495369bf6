"""Formats and parses sizes, counts and durations as people write them."""

import math
import re

KIB = 1024
MIB = 1024 * KIB
GIB = 1024 * MIB

_UNITS = ("B", "kB", "MB", "GB", "TB", "PB")
_RATE = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,9})?)\s*(?:([kmg])i?)?b?(?:/s)?", re.IGNORECASE)
_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,9})?)\s*(?:([kmgtp])(i?))?b?", re.IGNORECASE)
_DURATION = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,9})?)\s*(s|sec|m|min|h|d)?", re.IGNORECASE)
_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def _power(size: float) -> int:
    power = 0
    while power < len(_UNITS) - 1 and size >= 999.95 * 1000**power:
        power += 1
    return power


def _number(size: float, power: int) -> str:
    return f"{size:.0f}" if power == 0 else f"{size / 1000**power:.1f}"


def human_size(size: float) -> str:
    """A size in decimal units, as the Hub shows it: `4.7 GB`."""
    size = min(size, 10**24)  # a corrupt header can claim more than a float holds
    power = _power(size)
    return f"{_number(size, power)} {_UNITS[power]}"


def part_of(part: int, whole: int) -> str:
    """Two sizes as `3.1 of 4.7 GB`, or in exact bytes where rounding would hide their difference."""
    shown_part, shown_whole = human_size(part), human_size(whole)
    if shown_part == shown_whole and part != whole:
        return f"{part:,} of {whole:,} bytes"
    if _power(min(part, 10**24)) == _power(min(whole, 10**24)):
        shown_part = shown_part.partition(" ")[0]
    return f"{shown_part} of {shown_whole}"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def human_duration(seconds: float) -> str:
    minutes, whole_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes:02} min"
    if minutes:
        return f"{minutes} min {whole_seconds:02} s"
    return f"{seconds:.1f} s" if seconds < 9.95 else f"{whole_seconds} s"


def parse_duration(text: str) -> float:
    """Seconds from `90`, `45s`, `30m`, `1.5h`, `2d` or `forever`."""
    if text.strip().lower() == "forever":
        return math.inf
    if not (match := _DURATION.fullmatch(text.strip())):
        raise ValueError(f"{text!r} is not a duration such as 90s, 30m, 8h, 0 or forever")
    return float(match[1]) * _SECONDS_IN[(match[2] or "s")[0].lower()]


def parse_size(text: str) -> int:
    """Bytes from `500GB` or `1.5T`. The multiples are decimal, as sizes are shown, unless written as in `500GiB`."""
    match = _SIZE.fullmatch(text.strip())
    size = float(match[1]) * (KIB if match[3] else 1000) ** " kmgtp".index((match[2] or " ").lower()) if match else 0
    if size < 1000:
        raise ValueError(f"{text!r} is not a size of at least 1kB, such as 500GB or 2TB")
    return round(size)


def parse_rate(text: str) -> int:
    """Bytes a second from `5M` or `800k`. The multiples are binary, as in curl, wget and aria2c."""
    match = _RATE.fullmatch(text.strip())
    rate = int(float(match[1]) * KIB ** " kmg".index((match[2] or " ").lower())) if match else 0
    if rate < KIB:
        raise ValueError(f"{text!r} is not a rate of at least 1K, such as 800K or 5M")
    return rate
