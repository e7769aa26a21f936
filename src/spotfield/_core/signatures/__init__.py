"""Which genes each cell type has.

Signatures come from `discovery` or a `reference`, and are fitted by `learning` on a `training_sample` of the slide.
"""
