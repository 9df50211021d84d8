import itertools

import numpy as np
import pytest

from torch_tpu_bridge.parallel.layout import by_heads, even


def test_any_head_count_fits_any_device_count():
    for kv_heads, group, devices in itertools.product(range(1, 13), range(1, 9), range(1, 17)):
        q, kv = by_heads(0, kv_heads * group, kv_heads, devices)
        local_group = q.index.shape[1] // kv.index.shape[1]
        np.testing.assert_array_equal(q.index // group, kv.index.repeat(local_group, 1))
        assert sorted(q.index[q.owned()]) == list(range(kv_heads * group))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "devices", "each"),
    [(9, 3, 4, (3, 1)), (14, 2, 4, (4, 1)), (28, 4, 8, (4, 1)), (32, 8, 4, (8, 2))],
)
def test_pads_no_more_heads_than_it_must(heads, kv_heads, devices, each):
    assert tuple(layout.index.shape[1] for layout in by_heads(0, heads, kv_heads, devices)) == each


def test_a_layout_survives_a_reshape_exactly_when_the_parts_do():
    shapes = [(24,), (2, 12), (12, 2), (4, 6), (6, 4), (2, 3, 4), (4, 1, 6), (3, 2, 2, 2)]
    array = np.arange(24)
    for old, new, devices in itertools.product(shapes, shapes, (2, 3, 4)):
        for axis, target in itertools.product(range(len(old)), range(len(new))):
            if 1 in (old[axis], new[target]):
                continue
            layout = even(axis, old[axis], devices)
            parts = [array.reshape(old).take(index, axis).ravel() for index in layout.index]
            index = [np.unique(np.unravel_index(part, new)[target]).tolist() for part in parts]
            taken = [array.reshape(new).take(each, target).ravel() for each in index]
            moved = layout.reshaped(old, new, target)
            assert (moved and moved.index.tolist()) == (index if all(map(np.array_equal, parts, taken)) else None)
