"""Finds the operation behind an error, by running a trace of the operations again with some of them in float32."""
