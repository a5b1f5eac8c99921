"""The one representation of all annotations: a set of allowed classes for each pixel.

A set is an integer whose bit `n` allows class `n`. A pixel stores a code of one byte: a class index
for that class alone, VOID for all classes, or else the position of its set after the classes.
"""

from collections.abc import Callable, Iterable
from functools import reduce
from operator import or_
from typing import Any

import numpy as np

from omni_tf.datasets.classes import VOID

ClassSet = int


def join_sets(class_sets: Iterable[ClassSet]) -> ClassSet:
    return reduce(or_, class_sets, 0)


def list_members(class_set: ClassSet) -> list[int]:
    return [index for index in range(class_set.bit_length()) if class_set >> index & 1]


class LabelSets:
    """The sets of one image, by code."""

    def __init__(self, class_count: int) -> None:
        self.class_count, self.all_classes = class_count, (1 << class_count) - 1
        self._codes = {1 << index: index for index in range(class_count)}
        self._sets = list(self._codes)

    def get_set(self, code: int) -> ClassSet:
        return self.all_classes if code == VOID else self._sets[code]

    def encode_set(self, class_set: ClassSet) -> int:
        """Return the code of `class_set`. Without a free code it is VOID, which is never wrong."""
        if class_set not in self._codes and 0 < class_set < self.all_classes:
            self._codes[class_set] = min(len(self._sets), VOID)
            self._sets.append(class_set)
        return self._codes.get(class_set, VOID)

    def update_codes(
        self, codes: np.ndarray, selection: Any, update_set: Callable[[ClassSet], ClassSet]
    ) -> None:
        """Replace each set in `codes[selection]` by the result of `update_set`, in place."""
        selected, new_codes = codes[selection], np.zeros(256, np.uint8)
        for code in np.flatnonzero(np.bincount(selected.ravel())).tolist():
            new_codes[code] = self.encode_set(update_set(self.get_set(code)))
        codes[selection] = new_codes[selected]

    def build_table(self) -> np.ndarray:
        """Return whether each of 256 codes allows each class. VOID's row is all False."""
        table = np.zeros((256, self.class_count), bool)
        for code, class_set in enumerate(self._sets[:VOID]):
            table[code, list_members(class_set)] = True
        return table
