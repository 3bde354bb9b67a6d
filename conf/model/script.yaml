# @package _global_
# Your own script, unchanged, up to its call of fit. `mpexp train.py -- --rows 512` is short for this.
defaults:
  - /script_schema@model
  - _self_
  - override /dataset: script

model:
  _target_: mpexp.script.running.Script
  source: ??? # the .py file
  argv: [] # its arguments
  call: 1 # which call is examined; the script really runs the earlier ones
