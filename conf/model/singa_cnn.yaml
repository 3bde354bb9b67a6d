# @package _global_
# SINGA's CNN for MNIST. +experiment=singa_cnn adds the published training settings.
defaults:
  - /fixed_schema@model
  - _self_
  - override /dataset: mnist

model:
  _target_: mpexp.models.singa.cnn
