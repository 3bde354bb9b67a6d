"""The course of one audit, from a subject to a report."""
