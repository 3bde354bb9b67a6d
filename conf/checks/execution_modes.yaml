# Eager, graph and XLA execution give the same loss on one batch. A crash in one of them fails.
execution_modes:
  _target_: mpexp.checks.ExecutionModes
  # Roundoffs, as in layer_error. Warns.
  limit: 16.0
  # null is loss_curve's margin. Fails.
  margin: null
  # Training steps to take first in each mode. They cover the backward pass, at the cost of tracing it again.
  steps: 0
