"""The FP8 mixture-of-experts op."""
