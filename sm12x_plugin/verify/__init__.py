"""The self-check, which compares kernels with their reference on the card at hand."""
