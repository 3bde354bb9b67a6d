"""Datasets: synthesizers and readers that return a `Dataset`."""
