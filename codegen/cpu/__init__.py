"""The CPU target: generated C over hand-written kernels."""
