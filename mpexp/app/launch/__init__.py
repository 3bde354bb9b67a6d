"""Runs a task once or as a sweep, so that each job leaves an outcome however it ends."""
