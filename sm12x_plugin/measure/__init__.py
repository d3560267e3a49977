"""Timing kernels on the card at hand, for `sm12x bench` and `sm12x tune`."""
