"""What a picture of a slide needs, read in bounded memory, for the figures and the explorer alike.

A `View` is a rectangle in µm. The other modules read the classes, images, outlines and molecules that lie in one.
"""
