"""Compiled programs, bound to weights and state."""
