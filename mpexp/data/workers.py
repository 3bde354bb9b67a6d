"""Lets worker processes read a dataset whose class they cannot import.

On PyTorch with CUDA, and on macOS, a worker is spawned and gets the dataset as a pickle. The user's script or file has
no name by which it could import the class, and Keras would start such workers again without end.
"""

import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle


def send_with_its_code(data: Any) -> None:
    """Acts on a `PyDataset` or a `DataLoader` that has worker processes."""
    if getattr(data, "use_multiprocessing", None) is True:
        ForkingPickler.register(type(data), _by_value)
    elif hasattr(data, "collate_fn") and data.num_workers:
        ForkingPickler.register(type(data.dataset), _by_value)


def _by_value(dataset: Any) -> tuple[Any, tuple[bytes]]:
    return pickle.loads, (cloudpickle.dumps(dataset),)
