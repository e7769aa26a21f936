"""Checks of single arguments, with messages that name the remedy."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np


def check_positive(**values: Any) -> None:
    """Each value is None or a finite number above 0."""
    for name, value in values.items():
        if value is not None and not (isinstance(value, Real) and 0 < float(value) < np.inf):
            raise ValueError(f"`{name}` must be a number above 0, not {value!r}.")


def check_count(**values: Any) -> None:
    """Each value is None or a whole number from 1."""
    for name, value in values.items():
        if value is not None and not (isinstance(value, Integral) and int(value) >= 1):
            raise ValueError(f"`{name}` must be a whole number from 1, not {value!r}.")


def check_correlation(**values: Any) -> None:
    """Each value is None or a number from -1 to 1."""
    for name, value in values.items():
        if value is not None and not (isinstance(value, Real) and -1 <= float(value) <= 1):
            raise ValueError(f"`{name}` is a correlation and must lie between -1 and 1, not {value!r}.")


def check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    """The value is one of the choices."""
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def as_seed(rng: int | np.random.Generator | None) -> int:
    """An `rng` argument as one integer that can be recorded and sent to workers."""
    if isinstance(rng, int | np.integer) and 0 <= rng < 2**31:
        return int(rng)
    return int(np.random.default_rng(rng).integers(2**31))


def listed(names: Sequence[Any], most: int = 10) -> str:
    """Names for a message, cut short if there are many."""
    shown = ", ".join(repr(str(name)) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
