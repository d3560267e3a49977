"""A lossy all-reduce that sends INT8, around an engine's own collectives."""
