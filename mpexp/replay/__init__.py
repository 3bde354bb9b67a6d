"""Runs each stage alone in both precisions, to tell the error that it makes from the error that it inherits."""
