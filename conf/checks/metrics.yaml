# Compares each metric of evaluate, with the same weights on both sides.
metrics:
  _target_: mpexp.checks.Metrics
  # It fails at this share of float32's value, if that is twice what a jitter does.
  # In a coarse format only a worse value fails, and only if a t-test over the batches at 5% agrees.
  limit: 0.02
  # A scan of a coarse format lets the loss rise by this share, a sweep's margin. For a cross-entropy it is a share of
  # the perplexity.
  loss_limit: 0.05
