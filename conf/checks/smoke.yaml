# The seven classic checks, as written. Add another with 'checks=[smoke,layer_error]'.
defaults:
  - first_epoch
  - head_dtype
  - live_kernels
  - finite_forward
  - loss_ratio
  - _self_

head_dtype:
  strict: true
live_kernels:
  strict: true
finite_forward:
  strict: true
loss_ratio:
  strict: true
