import itertools

import numpy as np
import pytest

from mpexp.data.clouds.tables import distinct, hierarchy, neighbours
from mpexp.errors import DataError


@pytest.mark.parametrize("seed", range(12))
def test_tables_equal_a_plain_lookup(seed):
    generator = np.random.default_rng(seed)
    occupied = generator.random(generator.integers(1, 8, 3)) < generator.uniform(0.2, 1)
    occupied.flat[0] = True
    cells = generator.permutation(np.argwhere(occupied)) + generator.integers(-(10**9), 10**9, 3)
    window = 1 + seed % 2
    tables = hierarchy(cells, depths=3, window=window)

    def lookup(among, centres, offsets):
        rows = {tuple(cell): row for row, cell in enumerate(among, start=1)}
        return [
            [rows.get(tuple(centre + step), 0) for step in itertools.product(offsets, repeat=3)] for centre in centres
        ]

    for depth in range(3):
        assert tables.submanifold[depth].tolist() == lookup(cells, cells, range(-window, window + 1))
        if depth < 2:
            coarse = np.unique(cells // 2, axis=0)
            down, up = tables.down[depth], tables.up[depth]
            assert down.tolist() == lookup(cells, 2 * coarse, range(2))
            assert {(v + 1, p, down[v, p]) for v, p in np.argwhere(down)} == {
                (up[u, p], p, u + 1) for u, p in np.argwhere(up)
            }
            cells = coarse


def test_keys_do_not_wrap_at_the_edge():
    table = neighbours(np.array([[0, 0, 5], [0, 1, 0], [0, 5, 0], [1, 0, 2]]))
    assert np.count_nonzero(table, axis=1).tolist() == [1, 1, 1, 1]


@pytest.mark.parametrize("spacing", [1, 2**18])
def test_distinct_cells_equal_numpys_on_small_and_vast_grids(spacing):
    cells = np.random.default_rng(0).integers(-2, 3, (500, 3)) * spacing
    np.testing.assert_equal(distinct(cells), np.unique(cells, axis=0, return_inverse=True))


def test_a_grid_beyond_64_bits_is_refused():
    with pytest.raises(DataError, match="64 bits"):
        neighbours(np.array([[0, 0, 0], [2**22, 2**22, 2**22]]))
