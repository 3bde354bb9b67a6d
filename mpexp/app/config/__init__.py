"""Turns the command line and YAML files into a checked `Request`."""
