"""Caches that a program reads by ordinary ops, under a mask of its own."""
