"""Lanes on an NVIDIA GPU."""
