# Warns of errors that come from a CPU adding up in half precision outside XLA.
device_kernels:
  _target_: mpexp.checks.DeviceKernels
