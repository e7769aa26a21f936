"""Molecules and segmented cells: counting, reassignment and the search for missed cells.

`blocks` shows each task its molecules and segments, `reassign` gives the dangling ones a cell, and `counts` adds up the
result. `slide_model` first puts the tissue model on the slide's genes. Then each block becomes a `scaled` with pairs of
a molecule and one of its `candidates`, and `assignment` has the `network` score their `features`. `missed` does the
same for seeds. `baseline` and `coexpression` judge the result. `cleaning` then takes out what leaked in.
"""
