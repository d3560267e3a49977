"""Checks and times kernels on the card at hand: `sm12x check`, `bench` and `tune`."""
