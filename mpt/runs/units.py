"""Numbers as people read them. A value that is not known is a dash."""

import math
from collections.abc import Sequence

UNKNOWN = "–"


def number(value: float | None, digits: int = 4) -> str:
    if value is None or not math.isfinite(value):
        return UNKNOWN
    if 1000 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    if value == 0 or 0.01 <= abs(value) < 1000:
        return f"{float(f'{value:.{digits}g}'):g}"
    mantissa, exponent = f"{value:.{min(digits, 3) - 1}e}".split("e")
    return f"{float(mantissa):g}e{int(exponent)}"


def count(value: float | None) -> str:
    """Three digits and a suffix: 12.3k, 1.5M."""
    if value is None:
        return UNKNOWN
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if value >= size * 0.9995:
            return f"{value / size:.3g}{suffix}"
    return f"{value:.3g}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    if 0 < seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms" if seconds >= 0.001 else f"{seconds * 1000:.2f} ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest:02d} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02d} min"


def clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}:{rest:02d}" if minutes < 60 else f"{minutes // 60}:{minutes % 60:02d}:{rest:02d}"


def memory(size: float | None) -> str:
    if not size:
        return UNKNOWN
    if size >= 1000 * 2**20:
        return f"{size / 2**30:.1f} GiB"
    return f"{size / 2**20:.0f} MiB" if size >= 2**20 else f"{size / 2**10:.0f} KiB"


def percent(share: float | None) -> str:
    return UNKNOWN if share is None else f"{share:.0%}"


def plural(amount: float, noun: str) -> str:
    return f"{amount:,.0f} {noun}" + ("" if amount == 1 else "s")


def metric(name: str, value: float | None) -> str:
    if name.endswith("accuracy") and value is not None and 0 <= value <= 1:
        return f"{value:.2%}"
    return number(value)


def listed(items: Sequence[object], most: int = 8) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more
