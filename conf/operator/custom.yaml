# Your own layer. Functions are named as file.py:function or package.module:function.
defaults:
  - /custom_operator_schema
  - _self_

_target_: mpexp.calibration.operators.custom.Custom
source: ??? # takes nothing and returns a new layer
reference: null # takes the inputs, then the weights, as float64 arrays; null is the layer itself in float64
mutants: [] # wrong versions of the reference
shape: [16, 32] # of x, or a list of the shapes of x, x2 and so on
training: false
inputs: # add a weight by its name; otherwise it is drawn around its initial value
  x: [normal, 0, 1]
