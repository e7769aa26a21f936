"""From signatures and molecules to a cell type for each pixel.

`likelihood` cuts the slide into blocks, which `block_likelihood` labels with the kernels of `sharpening`.
"""
