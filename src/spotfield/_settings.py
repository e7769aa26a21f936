"""Process-wide switches, none of which changes a result."""

import logging
import sys
from dataclasses import dataclass
from typing import TextIO

logger = logging.getLogger("spotfield")

_LEVELS = (logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG)


class _CurrentStderr(logging.StreamHandler):
    """Notebooks and test runners replace ``sys.stderr`` after import."""

    @property
    def stream(self) -> TextIO:
        return sys.stderr

    @stream.setter
    def stream(self, _: TextIO) -> None:
        pass


logger.addHandler(_CurrentStderr())
logger.setLevel(logging.INFO)


@dataclass(slots=True)
class Settings:
    """Process-wide switches, none of which changes a result.

    Examples
    --------
    >>> sf.settings.progress = False
    >>> sf.settings.verbosity = 1
    """

    #: Show a progress bar on work that takes more than a second.
    progress: bool = True
    #: Side, in pixels, of the square that one task computes.
    tile_size: int = 512
    #: Bytes of sorted molecules that one step holds in memory; the rest wait in dask's temporary directory.
    memory_budget: int = 250_000_000

    @property
    def verbosity(self) -> int:
        """As in scanpy: 0 errors, 1 warnings, 2 information (the default), 3 details."""
        return sum(level >= logger.level for level in _LEVELS[1:])

    @verbosity.setter
    def verbosity(self, value: int) -> None:
        logger.setLevel(_LEVELS[min(max(value, 0), 3)])


settings = Settings()
