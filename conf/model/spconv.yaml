# @package _global_
# A sparse 3D U-Net that labels every point of a cloud, under a float32 head.
defaults:
  - /spconv_schema@model
  - _self_
  - override /dataset: scenes

model:
  _target_: mpexp.models.spconv.network.spconv
  filters: 16 # channels at depth 0; depth t has t + 1 times as many
  convolutions: 1 # submanifold convolutions in each stage
  residual: true
  momentum: 0.8 # of the moving statistics; Keras's 0.99 needs some 500 steps to settle
  class_balance: 0.5 # a class weighs its frequency to the minus this: 0 is unweighted, 1 is fully balanced
  focal_gamma: 0.0 # 0 is plain cross-entropy; 2 is the usual focal loss
  block_rows: auto # rows gathered at a time, or null for all; auto is 1024, or 65536 beside a GPU

train:
  batch_size: 4 # patches
