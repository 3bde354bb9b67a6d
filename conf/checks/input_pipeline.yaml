# Fails if the data that a script makes under the policy harms the float32 model.
input_pipeline:
  _target_: mpexp.checks.InputPipeline
