"""What mpexp needs of Keras on every backend: building under a policy, layer paths, and its private parts."""
