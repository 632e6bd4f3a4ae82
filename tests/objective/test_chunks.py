import numpy as np
import pytest

from sls_jax._objective.chunks import Chunking

SEED = np.array([0, 7], np.uint32)


@pytest.mark.parametrize("size", [1, 2, 10, 257, 4601, 32_561, 60_000])
@pytest.mark.parametrize(("rows", "groups"), [(256, 256), (1024, 32)])
def test_every_row_has_exactly_one_slot(size, rows, groups):
    chunking = Chunking.fit(size, rows, groups)
    slots = np.arange(chunking.count * chunking.rows, dtype=np.uint32)
    np.testing.assert_array_equal(np.sort(chunking.row_at(slots, SEED)), slots)
    np.testing.assert_array_equal(chunking.slots_of_rows(SEED)[chunking.row_at(slots, SEED)], slots)
    assert size <= len(slots) <= 1.01 * size + 1


def test_groups_of_sorted_data_vary_as_random_samples_do():
    chunking = Chunking.fit(64_000, 1000, 50)
    rows = chunking.row_at(np.arange(64_000, dtype=np.uint32), SEED)
    for label in (rows < 32_000, rows % 2):
        means = label.reshape(-1, chunking.group_size).mean(1)
        assert means.var() * chunking.group_size == pytest.approx(0.25, rel=0.1)
