# Every check. Tune one with checks.loss_curve.margin=0.1, or remove one with ~checks.loss_curve.
defaults:
  - dtypes
  - layer_error
  - finite_loss
  - loss_curve
  - skipped_steps
  - gradient_scale
  - gradient_underflow
  - stalled_updates
  - execution_modes
  - device_kernels
  - baseline_learns
  - first_epoch
  - head_dtype
  - live_kernels
  - finite_forward
  - loss_ratio
  # The list above only sets the order. Every other check in this folder follows, in the order of the alphabet.
  - /further_checks@_here_
