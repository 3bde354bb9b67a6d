# Compares predict on every row, with the same weights on both sides. Errors are shares of the output's spread.
predictions:
  _target_: mpexp.checks.Predictions
  # The median row fails at this, which leaves three correct bits. A single row warns.
  limit: 0.125
  # A single row fails at this.
  gross: 0.5
  # In a coarse format, this share of the predictions may change, so an accuracy moves by 2 points at most. Such a row
  # has another top class, unless float32 has the two within 60 to 40, or is off by more than half of the spread.
  disagreement: 0.02
  # There the probabilities may raise the perplexity by this share, which is a sweep's margin for the loss.
  divergence: 0.05
