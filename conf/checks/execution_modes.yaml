# Compares the loss on one batch, or on eight below 16 bits, under eager, graph and XLA execution. A crash in one fails.
execution_modes:
  _target_: mpexp.checks.ExecutionModes
  # It warns at this many roundoffs.
  limit: 16.0
  # It fails at this share. null takes loss_curve's margin.
  margin: null
  # It first takes this many training steps in each mode.
  steps: 0
