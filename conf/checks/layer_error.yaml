# Each stage, replayed alone on what float32 saw. Limits are in unit roundoffs of the format.
layer_error:
  _target_: mpexp.checks.LayerError
  # Roundings add in quadrature, so 16 allows for 256 of them in one stage. Beyond it, training decides.
  limit: 16.0
  # Over 1,000 roundings' worth of a stage's own error is harm in itself.
  fail_limit: 32.0
  # The floor is measured: float32 on rounded inputs and weights. Sound arithmetic adds about as much again.
  floor_factor: 4.0
  # An error of half the signal leaves one correct bit, whatever its origin.
  gross: 0.5
