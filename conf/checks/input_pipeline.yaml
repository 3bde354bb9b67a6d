# The data that a script makes under the policy, where Keras layers process it. The float32 model must end within the
# loss margin on it, or in a scan predict within an eighth of its outputs' spread.
input_pipeline:
  _target_: mpexp.checks.InputPipeline
