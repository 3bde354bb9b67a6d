"""This package says what the summary of a sweep tells, and what calibrations do."""
