"""Values as people type them. Each parser takes text and raises ValueError with what it expects."""

import ipaddress
import math
import os
import re
from decimal import Decimal

MIB = 1 << 20
GIB = 1 << 30
_LARGEST_COUNT = 2**31 - 1
_QUANTITY = re.compile(r"\+?(\d{1,20}(?:\.\d{1,9})?|\.\d{1,9})\s*([a-z]*)", re.ASCII)
_GROUPED = re.compile(r"\d{1,3}([,_ ]\d{3})+", re.ASCII)
_TRUTHS = dict.fromkeys(("true", "yes", "on", "y", "1", "enabled"), True) | dict.fromkeys(
    ("false", "no", "off", "n", "0", "disabled"), False
)
_BYTE_UNITS = {"b": 1} | {
    letter + suffix: 1 << 10 * power
    for power, letter in enumerate("kmgt", 1)
    for suffix in ("", "b", "i", "ib")
}
_TIME_UNITS: dict[str, float] = {"": 1, "ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}


class Quoted(str):
    """A scalar that was typed in quotes or as a block, and so is text whatever it looks like."""

    __slots__ = ()


def _quantity(text: str, expected: str) -> tuple[Decimal, str]:
    text = text.strip().lower()
    match = _QUANTITY.fullmatch(re.sub("[,_ ]", "", text) if _GROUPED.fullmatch(text) else text)
    if not match:
        raise ValueError(expected)
    return Decimal(match[1]), match[2]


def count(text: str, least: int = 1, most: int = _LARGEST_COUNT) -> int:
    """A whole number; `32k` is 32768."""
    expected = f"a whole number from {least} to {most}" + (", such as 4096 or 32k" if most > 65535 else "")
    number, unit = _quantity(text, expected)
    factor = {"": 1, "k": 1024, "m": MIB}.get(unit)
    # In much of the world 32.768 is thirty-two thousand, so 4.000 is not read as four.
    doubtful = not unit and number.as_tuple().exponent == -3
    if factor is None or doubtful or (number * factor) % 1 or not least <= number * factor <= most:
        raise ValueError(expected)
    return int(number * factor)


def mebibytes(text: str) -> int:
    """An amount of memory. A bare number is MiB, as in llama-server; G, GB and GiB are all 2^30."""
    expected = "an amount of memory, such as 512M or 18GiB (a bare number is MiB)"
    if is_off(text):
        return 0
    number, unit = _quantity(text, expected)
    factor = _BYTE_UNITS.get(unit or "m")
    if factor is None or number * factor > _LARGEST_COUNT * MIB:
        raise ValueError(expected)
    return math.ceil(int(number * factor) / MIB)


def seconds(text: str) -> float:
    expected = "a time, such as 30, 90s or 5m"
    if is_off(text):
        return 0.0
    number, unit = _quantity(text, expected)
    if unit not in _TIME_UNITS or number > 10**8:
        raise ValueError(expected)
    return float(number) * _TIME_UNITS[unit]


def is_off(text: str) -> bool:
    word = text.strip().lower()
    return word in ("none", "never") or _TRUTHS.get(word) is False


def truth(text: str) -> bool:
    try:
        return _TRUTHS[text.strip().lower()]
    except KeyError:
        raise ValueError("on or off") from None


def path(text: str, base: str) -> str:
    """An absolute path. Links stay as they are: shards and projectors are found by their names."""
    if not text.strip():
        raise ValueError("a path")
    return os.path.abspath(os.path.join(base, os.path.expanduser(text)))


def endpoint(text: str) -> str:
    match = re.fullmatch(r"([A-Za-z0-9_][\w.-]{0,252}):(\d{1,5})", text.strip(), re.ASCII)
    if not match or not 0 < int(match[2]) < 65536:
        raise ValueError("HOST:PORT, with a host name or an IPv4 address")
    return f"{match[1].lower()}:{int(match[2])}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def show_bytes(amount: float) -> str:
    return f"{amount / GIB:.1f} GiB" if abs(amount) >= GIB else f"{amount / MIB:.0f} MiB"
