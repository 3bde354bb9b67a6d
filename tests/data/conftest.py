import numpy as np
import pytest

from mpexp.data.arrays import arrays


@pytest.fixture
def load(tmp_path):
    """Saves the arrays, and reads them as a dataset with `options`."""

    def load(*unnamed, options=(), **named):
        np.savez(tmp_path / "data.npz", *unnamed, **named)
        return arrays(path=str(tmp_path / "data.npz"), **dict(options))

    return load
