"""Handing freed memory back to the system."""

import ctypes
import sys


def release_freed() -> None:
    """Trim the heap under glibc, which keeps what threads have freed: after sorting a slide, most of a gigabyte."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)) is not None:
        trim(0)
