"""The engines' own command lines, which doctor and `compare` read and write."""
