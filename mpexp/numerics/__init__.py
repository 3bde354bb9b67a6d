"""Floating-point formats, and how far a candidate is from its reference."""
