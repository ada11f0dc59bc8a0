"""The step graph, its meaning, and everything that turns it into a plan of kernels."""
