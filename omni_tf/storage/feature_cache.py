"""The disk cache of a frozen encoder's features, addressed by encoder and image content."""

import hashlib
import math
import os
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from omni_tf.config import Size
from omni_tf.config.settings import SIZE_MULTIPLE
from omni_tf.datasets.decoding.cache import BUDGET_VARIABLE, get_cache_budget, get_free_space
from omni_tf.runtime.files import compute_fingerprint, get_cache_root, write_atomically
from omni_tf.runtime.messages import UserError

VERSION = 1  # increment it when the encoder's arithmetic or the file format changes
DEFAULT_BUDGET = 10e9
CHECKSUM_BYTES = 4


class FeatureCache:
    """A `FeatureSource` on disk that evicts the least recently used features.

    A file holds float16 values followed by their checksum. `encode` takes one uint8 image, and
    `encoder` is a digest of its weights and precision.
    """

    def __init__(
        self,
        encode: Callable[[np.ndarray], np.ndarray],
        encoder: str,
        channels: int,
        patch_size: int = SIZE_MULTIPLE,
    ) -> None:
        self.encode, self.encoder = encode, encoder
        self.channels, self.patch_size = channels, patch_size
        self.directory = get_cache_root() / "features"
        self._lock = threading.Lock()
        self._pinned: set[Path] = set()
        entries = []
        for file in self.directory.glob("*.f16"):
            with suppress(OSError):  # another process may be evicting files
                status = file.stat()
                entries.append((status.st_mtime_ns, file, status.st_size))
        self._lru_entries = [(file, size) for _, file, size in sorted(entries, reverse=True)]
        self._used_bytes = sum(size for _, size in self._lru_entries)
        default_limit = (get_free_space() + self._used_bytes) / 2
        self.budget = get_cache_budget(min(DEFAULT_BUDGET, default_limit))
        self.limit = get_cache_budget(default_limit)

    def get_capacity(self, input_size: Size) -> int:
        """Return the maximum number of images of `input_size` that the cache can hold."""
        return int(self.limit // self._get_entry_size(input_size))

    def reserve_capacity(self, count: int, input_size: Size) -> None:
        """Grow the budget to `count` images, or raise UserError if that exceeds the limit."""
        if count > (capacity := self.get_capacity(input_size)):
            raise UserError(
                f"Training needs the features of {count:,} images or tiles, and the cache's "
                f"budget of {self.limit / 1e9:.2g} GB holds {capacity:,}. Raise "
                f"{BUDGET_VARIABLE}, point OMNI_TF_CACHE at a larger disk, lower --pool or "
                "--size, or use --model unet."
            )
        self.budget = max(self.budget, count * self._get_entry_size(input_size))

    def get_features(self, image: np.ndarray) -> np.ndarray:
        """Return the features of `image`, encoding and storing them on a cache miss."""
        return self._load_or_encode(self._get_path(image), image)

    def pin_features(self, image: np.ndarray) -> Path:
        """Store the features of `image`, exempt them from eviction, and return their path."""
        file = self._get_path(image)
        with self._lock:
            self._pinned.add(file)
        self._load_or_encode(file, image)
        return file

    def map_features(
        self, key: Path, input_size: Size, read_image: Callable[[], np.ndarray]
    ) -> np.ndarray:
        """Return pinned features as a memory map, so that a crop reads only its region."""
        try:
            return np.memmap(key, np.float16, "r", shape=self._get_shape(input_size))
        except FileNotFoundError:  # another process has evicted the file
            return self.get_features(read_image())

    def _get_shape(self, input_size: tuple[int, ...]) -> tuple[int, int, int]:
        return input_size[0] // self.patch_size, input_size[1] // self.patch_size, self.channels

    def _get_entry_size(self, input_size: Size) -> int:
        return 2 * math.prod(self._get_shape(input_size)) + CHECKSUM_BYTES

    def _get_path(self, image: np.ndarray) -> Path:
        digest = hashlib.sha256(np.ascontiguousarray(image).data).hexdigest()
        fingerprint = compute_fingerprint(VERSION, self.encoder, image.shape, digest)
        return self.directory / f"{fingerprint}.f16"

    def _load_or_encode(self, file: Path, image: np.ndarray) -> np.ndarray:
        with suppress(OSError):
            content = file.read_bytes()
            values = memoryview(content)[:-CHECKSUM_BYTES]
            if len(values) and _compute_checksum(values) == content[-CHECKSUM_BYTES:]:
                os.utime(file)
                return np.frombuffer(values, np.float16).reshape(self._get_shape(image.shape))
        features = self.encode(image)
        if self._allocate_space(file, features.nbytes + CHECKSUM_BYTES):
            with write_atomically(file) as temporary_path, temporary_path.open("wb") as output:
                output.write(features.data)
                output.write(_compute_checksum(features.data))
        return features

    def _allocate_space(self, file: Path, size: int) -> bool:
        with self._lock:
            while self._used_bytes + size > self.budget and self._lru_entries:
                oldest, oldest_size = self._lru_entries.pop()
                if oldest not in self._pinned:
                    with suppress(OSError):
                        oldest.unlink()
                    self._used_bytes -= oldest_size
            if self._used_bytes + size > self.budget:
                return False
            self._used_bytes += size
            return True


def _compute_checksum(values: memoryview) -> bytes:
    return zlib.crc32(values).to_bytes(CHECKSUM_BYTES)
