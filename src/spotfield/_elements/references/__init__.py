"""A user's reference, in any of its forms, matched to a slide's genes."""
