"""Pieces that do not depend on the op: devices, scales, quantization, the tile product."""
