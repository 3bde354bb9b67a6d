# Runs your own train_step in float32 under the loss scaler, where scaling is exact.
step_scaling:
  _target_: mpexp.checks.StepScaling
  # It fails if two loss scales make the weights' change differ by this share.
  limit: 0.01
  # It fails if one skipped step does so by this share.
  skip_limit: 0.5
