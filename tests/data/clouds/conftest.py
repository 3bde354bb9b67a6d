import laspy
import numpy as np
import pytest

from mpexp.data.clouds.scenes import scene


@pytest.fixture
def write_tile(tmp_path):
    """Writes a synthetic scene with codes 2, 5 and 6. `edit` changes the `LasData` first."""

    def write(name="tile.las", *, version="1.4", point_format=6, unit=1.0, records=(), edit=None, seed=0, size=16):
        cloud = scene(np.random.default_rng(seed), size, density=6)
        header = laspy.LasHeader(version=version, point_format=point_format)
        xyz = cloud.xyz / unit
        header.offsets, header.scales = np.floor(xyz.min(axis=0)), np.full(3, 0.001)
        header.vlrs.extend(records)
        tile = laspy.LasData(header)
        tile.x, tile.y, tile.z = xyz.T
        tile.classification = np.array([2, 5, 6], np.uint8)[cloud.labels]
        tile.intensity = (cloud.attributes[:, 0] * 65535).astype(np.uint16)
        tile.number_of_returns = 1 + cloud.attributes[:, 1].astype(np.uint8)
        if edit:
            edit(tile)
        path = tmp_path / name
        with path.open("wb") as file:
            tile.write(file, do_compress=path.suffix.lower() == ".laz")
        return path

    return write
