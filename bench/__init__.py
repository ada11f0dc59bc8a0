"""Measures lanec against llama.cpp and against the machine. docs/performance.md shows the results."""
