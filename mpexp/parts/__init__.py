"""Finds what a configuration names: the built-in options, and the user's own code."""
