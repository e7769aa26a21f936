"""Refusals that a program may want to tell from others."""


class NothingToCleanError(ValueError):
    """The cells are all of one lineage, so a leak cannot be told from a cell's own molecules."""
