"""Trains a model through its own `fit`, and records what happened."""
