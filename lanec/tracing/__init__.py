"""Runs traces of Python functions."""
