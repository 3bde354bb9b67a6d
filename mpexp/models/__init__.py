"""Built-in models, and the loader for the user's own."""
