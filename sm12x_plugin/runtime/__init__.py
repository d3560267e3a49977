"""What both ops need on the host, to check their arguments and launch their kernels."""
