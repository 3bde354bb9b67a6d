"""Observes a model under a policy, and judges each observation. It sees the model only through a `Subject`."""
