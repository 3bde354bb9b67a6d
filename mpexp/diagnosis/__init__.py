"""Replays each stage alone, names the culprit, and searches for the smallest repair."""
