"""Derives prefill and batching from `decode`: one analysis of state, and the batched graph that follows from it."""
