# @package _global_
# SINGA's MLP for MNIST. +experiment=singa_mlp adds the published training settings.
defaults:
  - /fixed_schema@model
  - _self_
  - override /dataset: mnist

model:
  _target_: mpexp.models.singa.mlp
