"""Arrays in, arrays out. Nothing here knows SpatialData, AnnData or matplotlib."""
