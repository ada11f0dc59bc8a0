"""Continuous batching, with prefix reuse and speculation."""
