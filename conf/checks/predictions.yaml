# The model's own predict on every row, with the same weights on both sides.
# Errors are shares of how much an output varies over the rows, and count only beyond a measured floor.
predictions:
  _target_: mpexp.checks.Predictions
  # For the median row: 32 bfloat16 roundoffs, which leaves three correct bits. A single row beyond it warns.
  limit: 0.125
  # For a single row: at most one correct bit is left.
  gross: 0.5
