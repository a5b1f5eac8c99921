"""Cover an image with overlapping tiles. An image that fits `input_size` is one tile."""

import math
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np

from omni_tf.config import Size

OVERLAP = 0.25


@dataclass(frozen=True)
class Span:
    """A tile along one axis, in pixels of the working resolution."""

    source: slice
    core: slice  # the range that is closer to this tile's center than to any other's

    @property
    def relative_core(self) -> slice:
        return slice(self.core.start - self.source.start, self.core.stop - self.source.start)

    def upscale_core(self, scale: float, block_size: int) -> list[tuple[slice, np.ndarray]]:
        """Return the core at the original size, in blocks of `block_size`.

        Each block is a slice of the original image and its sampling positions in the tile.
        """
        start, stop = round(self.core.start * scale), round(self.core.stop * scale)
        blocks = []
        for block_start in range(start, stop, block_size):
            positions = (block_start + np.arange(block_size) + 0.5) / scale - 0.5
            positions = np.clip(positions, self.source.start, self.source.stop - 1)
            block = slice(block_start, min(block_start + block_size, stop))
            blocks.append((block, (positions - self.source.start).astype(np.float32)))
        return blocks


Tile = tuple[Span, Span]


def compute_tiles(working_size: Size, input_size: Size) -> list[Tile]:
    """Return the (row, column) spans of the tiles, in row-major order."""
    rows, columns = map(_compute_spans, working_size, input_size)
    return list(product(rows, columns))


def _compute_spans(length: int, tile_length: int) -> list[Span]:
    tile_length = min(tile_length, length)
    count = 1 + math.ceil((length - tile_length) / (tile_length * (1 - OVERLAP)))
    starts = np.linspace(0, length - tile_length, count).round().astype(int).tolist()
    midpoints = ((first + tile_length + second) // 2 for first, second in pairwise(starts))
    borders = [0, *midpoints, length]
    return [
        Span(slice(start, start + tile_length), slice(*core))
        for start, core in zip(starts, pairwise(borders), strict=True)
    ]
