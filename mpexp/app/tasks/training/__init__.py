"""The parts of `task=train`."""
