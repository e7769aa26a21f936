"""What spotfield has put in an object.

Each result has a `record` of who made it and from what. `results` stores and finds them, and `keys` guards names.
"""
