"""Is this Keras model safe in half precision, which layer is at fault, and what is the smallest fix?"""

__version__ = "0.1.0"
