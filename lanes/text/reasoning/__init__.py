"""Reasoning: the markers around a thought, the switches that ask for one, and the reader that sets it apart."""
