# Compares predict on every row, with the same weights on both sides. Errors are shares of the output's spread.
predictions:
  _target_: mpexp.checks.Predictions
  # The median row fails at this, which leaves three correct bits. A single row warns.
  limit: 0.125
  # A single row fails at this.
  gross: 0.5
