"""The density of molecules.

`kde` blurs a tile's molecules on a `canvas`, with a `bandwidth` from the data. `background` says which densities are
tissue, and `maxima` samples the genes' vectors where the density peaks.
"""
