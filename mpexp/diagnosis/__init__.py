"""From findings to culprits, their explanations and a repair."""
