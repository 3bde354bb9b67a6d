"""The charts of an audit or a training. Importing one loads Matplotlib, so only a page does."""
