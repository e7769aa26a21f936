"""The tiled index of a slide.

Batches of rows are sorted into `shards`, fixed squares. `tiles` holds them all and hands each task those around it.
"""
