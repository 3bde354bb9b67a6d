# A model's own train_step, in float32 under the loss scaler. Errors are shares of the weights' change.
step_scaling:
  _target_: mpexp.checks.StepScaling
  # Between two loss scales. A sound step shows exactly 0, or the little that an epsilon beside a norm makes.
  limit: 0.01
  # After one skipped step: half the change. It must also be more than the loss of three quarters of the steps explains.
  skip_limit: 0.5
