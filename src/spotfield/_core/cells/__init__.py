"""Molecules and segmented cells: counting, reassignment and the search for missed cells.

`blocks` shows each task its molecules and segments, `reassign` gives the dangling ones a cell, and `counts` adds up the
result. In the default flavor, `slide_model` first learns the types' `profiles`. Then each block becomes a `scene` with
pairs of a molecule and one of its `candidates`, and `assignment` has the `network` score their `features`. `missed`
does the same for seeds. The published flavor is `sparcle_paper`. `baseline` and `coexpression` judge both.
`cleaning` then takes out what leaked in.
"""
