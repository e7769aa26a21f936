"""Compiling with numba, with a cache that notices a change in any code that a kernel may inline."""

import hashlib
import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba

_PACKAGE = Path(__file__).parents[2]
_OUR_IMPORT = re.compile(rb"^from spotfield\.([\w.]+) import", re.MULTILINE)


def kernel(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Compile a serial function that releases the GIL. `options` are those of `numba.njit`.

    Assigning an array to a slice, and ``inline="always"``, each take seconds to compile.
    """
    if function is None:
        return partial(kernel, **options)
    # numba checks only the kernel's own file, but it names the cached code after the function.
    function.__qualname__ += f"_{_sources_hash(function.__module__.removeprefix('spotfield.'))}"
    options |= {"nogil": True, "no_cfunc_wrapper": True}  # no kernel is called from C
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # no folder can hold the cache
        return numba.njit(function, **options)


@cache
def _sources_hash(module: str) -> str:
    """A hash of one of our modules and of all that it imports from the others."""
    path = _PACKAGE.joinpath(*module.split(".")).with_suffix(".py")
    source = path.read_bytes() if path.is_file() else b""
    imported = [_sources_hash(name.decode()) for name in _OUR_IMPORT.findall(source)]
    return hashlib.sha1(source + "".join(imported).encode()).hexdigest()[:8]
