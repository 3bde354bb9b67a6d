"""Floating-point formats and precisions as data, and what it means to be close or finite."""
