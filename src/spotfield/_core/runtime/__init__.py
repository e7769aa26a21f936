"""What the other rooms run on: argument checks, dask tasks, spooling, compiled kernels and SIMD.

Nothing here knows of molecules. Work is cut into `tasks`, whose large results wait in a `spool`.
"""
