"""Handing freed memory back to the system."""

import ctypes
import sys

import pyarrow


def release_freed() -> None:
    """Arrow's pool and glibc's heap keep what threads have freed: after reading a slide, most of a gigabyte."""
    pyarrow.default_memory_pool().release_unused()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)) is not None:
        trim(0)
