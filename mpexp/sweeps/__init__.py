"""Turns the outcomes of many audits into one verdict for each policy. It imports no framework."""
