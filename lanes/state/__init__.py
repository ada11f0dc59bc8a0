"""Sequences: their state, their history and their saved files."""
