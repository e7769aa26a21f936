"""How SpatialData holds things: keys, transformations, molecules in, layers out."""
