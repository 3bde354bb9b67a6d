"""The user's own script as a source of a model and its data, and a patched copy of their files."""
