"""Images and labels that we make, with their tables.

`fields` fix a grid and kernel, `clusters` hold the sampled vectors, and `class_maps` hold cell types and domains.
"""
