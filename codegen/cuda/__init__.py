"""CUDA C for a plan, and its cubin."""
