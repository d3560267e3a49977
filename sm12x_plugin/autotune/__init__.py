"""Checks and times a layer's kernels on the card at hand, and binds it to the faster."""
