"""A user's cells, from shapes, labels or a column of ids.

`choice` finds them, `segments` joins them with a slide's molecules once `fit` has seen that they belong together, and
`footprints` joins them with the pixels of a map.
"""
