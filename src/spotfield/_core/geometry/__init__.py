"""Grids, polygons, convex outlines, rasters and surfaces, all in µm.

A `grid` ties pixels to places, and `patches` hold the filled parts of a raster. `alignment` says whether cells lie on
molecules. The other files go between shapes, points and pixels.
"""
