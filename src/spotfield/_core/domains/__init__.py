"""From a map of cell types to tissue domains.

The map is counted in `composition_bins`. `partition` groups the bins, as the paper does or with the `potts` model.
"""
