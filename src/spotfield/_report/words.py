"""Numbers and lists as a reader would say them."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np


def percent(share: float) -> str:
    if not np.isfinite(share):
        return ""
    return (
        "<0.01%"
        if 0 < share < 1e-4
        else f"{share:.{0 if share >= 0.095 or not share else 1 if share >= 0.001 else 2}%}"
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def some(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def extent(width: float, height: float) -> str:
    """Of lengths in µm."""
    return (
        f"{width:,.0f} × {height:,.0f} µm"
        if max(width, height) < 2000
        else f"{width / 1e3:.1f} × {height / 1e3:.1f} mm"
    )


def as_text(value: Any) -> str:
    """An option's value."""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, Real):
        return f"{value:,}" if isinstance(value, Integral) else f"{value:.4g}"
    if isinstance(value, list | tuple):
        return some([as_text(one) for one in value], 8)
    return str(value)
