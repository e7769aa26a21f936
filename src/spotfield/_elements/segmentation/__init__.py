"""A user's cells, from shapes, labels or a column of ids.

`segments` joins them with a slide's molecules, and `footprints` with the pixels of a map.
"""
