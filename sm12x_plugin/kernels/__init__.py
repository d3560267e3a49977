"""Triton code that both ops share."""
