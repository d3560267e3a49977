"""The dense block-FP8 linear op."""
