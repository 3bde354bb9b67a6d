# Judges the replay of each stage.
layer_error:
  _target_: mpexp.checks.LayerError
  # Beyond this many roundoffs, a stage is suspect. Errors add in quadrature, so that allows for 256 roundings.
  limit: 16.0
  # Beyond this many, a stage's own error fails.
  fail_limit: 32.0
  # An error is the stage's own if it is this many times the floor.
  floor_factor: 4.0
  # This share of the output leaves one correct bit, and fails whatever its origin.
  gross: 0.5
