"""Measured tolerances for operators: how often they flake, and what they still catch."""
