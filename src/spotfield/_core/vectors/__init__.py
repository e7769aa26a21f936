"""Expression vectors, as the SSAM paper treats them.

Counts go through `normalization`, then a graph of `neighbors`, then `clustering`. `markers` describes the clusters.
"""
