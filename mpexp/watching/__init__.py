"""What `PrecisionMonitor` does on a long run: it foresees an overflow, and saves the step that went wrong."""
