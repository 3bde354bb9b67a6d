"""This package says what a `Report` tells. A report prints itself through it, so it imports `Report` only as a type."""
