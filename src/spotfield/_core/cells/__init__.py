"""Molecules and segmented cells: counting, reassignment and the search for missed cells.

`blocks` shows each task its molecules and segments. `reassign` gives the dangling ones a cell, by the `posterior` or
by `sparcle_paper`, and `counts` adds up the result.
"""
