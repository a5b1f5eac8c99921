"""The subset of a data set that is measured, and the measurements of a mask."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from omni_tf.datasets.decoding.masks import compute_areas_and_perimeters
from omni_tf.datasets.split import select_evenly


@given(st.integers(1, 5000), st.integers(1, 300))
def test_a_subset_is_evenly_spaced_and_contained_in_any_larger_one(count, max_count):
    subset = select_evenly(range(count), max_count)
    assert len(subset) == min(count, max_count)
    assert set(subset) <= set(select_evenly(range(count), max_count + 9))
    assert np.diff([*subset, count], prepend=0).max() <= 2.5 * count / len(subset)


def test_area_and_perimeter_of_a_rectangle():
    mask = np.zeros((20, 30), np.uint8)
    mask[5:8, 4:24] = 7
    assert compute_areas_and_perimeters(mask)[:, [0, 7]].tolist() == [[540, 60], [46, 46]]
