"""Grids, polygons, convex outlines, rasters and surfaces, all in µm.

A `grid` ties pixels to places. The other files go between shapes, points and pixels.
"""
