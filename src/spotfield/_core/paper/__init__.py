"""The published methods, which `flavor="paper"` runs.

`correlation_map` is SSAM's map, and serves scaled signatures too. `sparcle` assigns molecules by `gaussian_clusters` of
the cells, and `sparcle_slide` runs it over a slide.
"""
