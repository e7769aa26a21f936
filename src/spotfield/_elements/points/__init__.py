"""Points elements as molecules in µm.

A `slide` reads each partition as one of its `batches`, in the `units` and `frame` of the analysis, and sorts them.
"""
