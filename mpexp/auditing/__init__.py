"""The course of one audit: what to gather next, and when to stop."""
