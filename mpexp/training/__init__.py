"""Trains the reference and its candidates from the same weights, on the same batches, with the same draws."""
