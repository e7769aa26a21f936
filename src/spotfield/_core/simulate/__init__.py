"""A tissue with known truth: a `layout` of cells, which `tissue` fills with molecules."""
