"""Descriptions of cards, formats, layers and settings. Imports neither torch nor Triton."""
