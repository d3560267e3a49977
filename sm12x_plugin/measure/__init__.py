"""Times kernels on the card, in this process or in one that may be killed."""
