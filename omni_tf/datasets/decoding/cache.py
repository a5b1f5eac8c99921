"""The cache of decoded files.

Each entry holds a checksum and a line of JSON, and then the array if the disk has room for it.
"""

import hashlib
import json
import math
import os
import shutil
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from omni_tf.config import Size
from omni_tf.datasets.decoding import images
from omni_tf.datasets.decoding.images import Resolution
from omni_tf.datasets.decoding.masks import PixelCode, encode_mask, read_mask
from omni_tf.datasets.decoding.tiff_pages import find_mask_sidecar
from omni_tf.runtime.events import track_progress
from omni_tf.runtime.files import (
    compute_file_digest,
    compute_fingerprint,
    get_cache_root,
    write_atomically,
)
from omni_tf.runtime.messages import UserError, raise_errors
from omni_tf.runtime.parallel import map_in_threads

Metadata = dict[str, Any]

VERSION = 3  # increment it whenever decoding changes
BUDGET_VARIABLE = "OMNI_TF_CACHE_GB"
FILE_OVERHEAD_BYTES = 4096  # an entry's size without its array


class CacheEntry:
    """One image at one resolution. It has few attributes, since there may be millions."""

    __slots__ = (
        "_directory",
        "_is_verified",
        "_offset",
        "digest",
        "error",
        "resolution",
        "shape",
        "size",
        "source",
    )

    def __init__(self, source: Path, resolution: Resolution, directory: str) -> None:
        self.source, self.resolution, self._directory = source, resolution, directory
        self.error = self.digest = ""  # the digest is of the file's content
        self.size: Size = (0, 0)  # the original size
        self.shape: tuple[int, ...] = ()
        self._offset = 0  # of the array in the entry's file; 0 if it is not there
        self._is_verified = False  # whether this process has verified the array's checksum

    @property
    def _path(self) -> str:
        key = compute_fingerprint(str(self.source))
        return f"{self._directory}/{key[:2]}/{key}"

    @property
    def is_stored(self) -> bool:
        return self._offset > 0

    @property
    def thumbnail(self) -> np.ndarray:
        return np.frombuffer(bytes.fromhex(self._read_header()[0]["thumbnail"]), np.float16)

    def read_array(self) -> np.ndarray:
        """Return the cached array, or else decode the image.

        The array is memory-mapped, so a crop reads only its region.
        """
        if not self.is_stored:
            return self.decode_at(self.resolution).read_array()
        if not self._is_verified:
            with suppress(OSError, ValueError):
                checksum = zlib.crc32(self._map_array().data)
                self._is_verified = checksum == self._read_header()[0]["checksum"]
        if not self._is_verified:
            self.store()
        if not self._is_verified:
            raise UserError(f"{self.source} cannot be read: {self.error}.")
        return self._map_array()

    def decode_at(self, resolution: Resolution) -> "InMemoryImage":
        """Decode the source image at `resolution`, bypassing the cache."""
        return InMemoryImage.from_file(self.source, resolution, self.digest)

    def _map_array(self) -> np.ndarray:
        return np.memmap(self._path, self._get_dtype(), "r", self._offset, self.shape)

    def load_metadata(self) -> bool:
        """Load the entry's metadata, and return whether it is up to date with the source."""
        try:
            metadata, offset, length = self._read_header()
            if (
                metadata["stamp"] != get_file_signature(self.source)
                or metadata["bytes"] != length - offset
            ):
                return False
        except (OSError, ValueError):
            return False
        self._apply_metadata(metadata, offset)
        return True

    def store(self, with_array: bool = True) -> None:
        try:
            signature = get_file_signature(self.source)
            array, metadata = self._decode_source()
            digest = compute_file_digest(self.source)
        except images.DECODING_ERRORS as error:
            self.error = images.describe_decoding_error(error)
            return
        metadata |= {"digest": digest, "shape": array.shape, "bytes": array.nbytes * with_array}
        content = np.ascontiguousarray(array).data if with_array else b""
        line = json.dumps(metadata | {"stamp": signature, "checksum": zlib.crc32(content)}).encode()
        header = b"%08x%b\n" % (zlib.crc32(line), line)
        with (
            write_atomically(Path(self._path)) as temporary_path,
            temporary_path.open("wb") as output,
        ):
            output.write(header)
            output.write(content)
        self._apply_metadata(metadata, len(header))
        self._is_verified = with_array

    def _read_header(self) -> tuple[Metadata, int, int]:
        with open(self._path, "rb", buffering=4096) as file:  # noqa: PTH123 (Path is slow)
            header = file.readline()
            if int(header[:8], 16) != zlib.crc32(header[8:-1]):
                raise ValueError("the header is damaged")
            return json.loads(header[8:].decode()), len(header), file.seek(0, 2)

    def _apply_metadata(self, metadata: Metadata, offset: int) -> None:
        self.digest, self._offset = metadata["digest"], offset if metadata["bytes"] else 0
        self.size, self.shape = _intern_tuple(*metadata["size"]), _intern_tuple(*metadata["shape"])

    def _decode_source(self) -> tuple[np.ndarray, Metadata]:
        pixels, size, thumbnail = images.read_image(self.source, self.resolution)
        return pixels, {"size": size, "thumbnail": thumbnail.tobytes().hex()}

    def _get_dtype(self) -> type:
        return np.uint8


class MaskCacheEntry(CacheEntry):
    """One mask at one resolution. Its array holds each pixel's index into `codes`."""

    __slots__ = ("codes",)

    def read_full_size(self) -> np.ndarray:
        """Return each pixel's index into `codes`, at the original size."""
        return read_mask(self.source, Resolution(None))[0]

    def _apply_metadata(self, metadata: Metadata, offset: int) -> None:
        super()._apply_metadata(metadata, offset)
        self.codes = [
            PixelCode(value, rgb and tuple(rgb), *rest) for value, rgb, *rest in metadata["codes"]
        ]

    def _decode_source(self) -> tuple[np.ndarray, Metadata]:
        indices, size, codes = read_mask(self.source, self.resolution)
        return indices, {"size": size, "codes": codes}

    def _get_dtype(self) -> type:
        return np.uint8 if len(self.codes) <= 256 else np.uint16


class InMemoryImage(CacheEntry):
    """A decoded image that is held in memory and not in the cache."""

    __slots__ = ("_pixels", "_thumbnail")

    def __init__(
        self, source: Path, resolution: Resolution, decoded: images.DecodedImage, digest: str = ""
    ) -> None:
        super().__init__(source, resolution, "")
        self._pixels, self.size, self._thumbnail = decoded
        self.shape, self.digest = self._pixels.shape, digest

    @classmethod
    def from_file(cls, source: Path, resolution: Resolution, digest: str = "") -> "InMemoryImage":
        try:
            decoded = images.read_image(source, resolution)
            return cls(source, resolution, decoded, digest or compute_file_digest(source))
        except images.DECODING_ERRORS as error:
            reason = images.describe_decoding_error(error)
            raise UserError(f"{source} cannot be read: {reason}.") from error

    @property
    def is_stored(self) -> bool:
        return True

    @property
    def thumbnail(self) -> np.ndarray:
        return self._thumbnail.ravel()

    def read_array(self) -> np.ndarray:
        return self._pixels


class ArrayImage(InMemoryImage):
    """An image that has no file. It keeps the original pixels for other resolutions."""

    __slots__ = ("_original",)

    def __init__(self, source: Path, resolution: Resolution, pixels: np.ndarray) -> None:
        self._original = pixels
        image = Image.fromarray(pixels).convert("RGB")
        decoded = images.resize_to_resolution(image, resolution, (image.height, image.width))
        super().__init__(source, resolution, decoded, _compute_array_digest(pixels))

    def decode_at(self, resolution: Resolution) -> InMemoryImage:
        return ArrayImage(self.source, resolution, self._original)


class ArrayMask(MaskCacheEntry):
    """A mask of class indices that has no file and no cache entry."""

    __slots__ = ("_indices", "_original")

    def __init__(self, source: Path, resolution: Resolution, labels: np.ndarray) -> None:
        super().__init__(source, Resolution(resolution.size), "")
        self._indices, self.size, self.codes = encode_mask(labels, self.resolution)
        self._original = labels.reshape(self.size).astype(np.uint8)
        self.shape, self.digest = self._indices.shape, _compute_array_digest(self._original)

    @property
    def is_stored(self) -> bool:
        return True

    def read_array(self) -> np.ndarray:
        return self._indices

    def read_full_size(self) -> np.ndarray:
        return encode_mask(self._original, Resolution(None))[0]


def _compute_array_digest(array: np.ndarray) -> str:
    return compute_fingerprint(array.shape, hashlib.sha256(array.tobytes()).hexdigest())


@lru_cache(maxsize=1024)
def _intern_tuple(*numbers: int) -> Any:
    return numbers


def get_file_signature(path: Path) -> list[int]:
    """Return the size, mtime and ctime of `path` and of its validity mask.

    The ctime detects edits that restore the size and the mtime.
    """
    status, sidecar = path.stat(), find_mask_sidecar(path)
    numbers = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return numbers + get_file_signature(sidecar) if sidecar else numbers


def cache_images(
    paths: Sequence[Path], resolution: Resolution, allow_streaming: bool = False
) -> list[CacheEntry]:
    """Return a cache entry for each of `paths`, decoding those that are missing.

    With `allow_streaming`, images beyond the budget store only metadata and decode on each read.
    """
    directory = _get_cache_directory("images", resolution)
    entries = [CacheEntry(path, resolution, directory) for path in paths]
    _fill_cache(entries, "images", channels=3, allow_streaming=allow_streaming)
    return entries


def cache_masks(paths: Sequence[Path], resolution: Resolution) -> list[MaskCacheEntry]:
    resolution = Resolution(resolution.size)
    directory = _get_cache_directory("masks", resolution)
    entries = [MaskCacheEntry(path, resolution, directory) for path in paths]
    _fill_cache(entries, "masks", channels=1)
    return entries


def store_within_budget(entries: Sequence[CacheEntry], unlabeled: Sequence[CacheEntry]) -> int:
    """Cache as many streamed images as the budget allows, and return how many remain."""
    remaining, selected = _compute_remaining_budget(unlabeled), []
    streamed = [entry for entry in entries if not entry.is_stored]
    for entry in streamed:
        if (remaining := remaining - math.prod(entry.shape)) >= 0:
            selected.append(entry)
    _store_entries(selected, "caching images")
    return len(streamed) - len(selected)


def require_space(required_bytes: float, hint: str) -> None:
    if required_bytes > (free := get_free_space()):
        raise UserError(
            f"The cache needs {required_bytes / 1e9:,.1f} GB more, and the disk of "
            f"{get_cache_root()} has {free / 1e9:,.1f} GB free. Point OMNI_TF_CACHE at a larger "
            f"disk, or {hint}."
        )


def _get_cache_directory(kind: str, resolution: Resolution) -> str:
    return str(get_cache_root() / f"{kind}-{compute_fingerprint(VERSION, resolution)}")


def get_free_space() -> int:
    get_cache_root().mkdir(parents=True, exist_ok=True)
    return shutil.disk_usage(get_cache_root()).free


def get_cache_budget(default: float) -> float:
    """Return OMNI_TF_CACHE_GB in bytes, the limit for each large cache, or else `default`."""
    text = os.environ.get(BUDGET_VARIABLE)
    try:
        return 1e9 * float(text) if text else default
    except ValueError:
        raise UserError(f"{BUDGET_VARIABLE} takes gigabytes, such as 50; got {text!r}.") from None


def _compute_remaining_budget(entries: Sequence[CacheEntry]) -> float:
    """Return the bytes that the unlabeled `entries` may still use.

    The default budget is half of the free space and their current size together.
    """
    used = sum(math.prod(entry.shape) for entry in entries if entry.is_stored)
    return min(get_cache_budget((get_free_space() + used) / 2) - used, 0.9 * get_free_space())


def _fill_cache(
    entries: Sequence[CacheEntry], kind: str, channels: int, allow_streaming: bool = False
) -> None:
    missing = [e for e in entries if not e.load_metadata() or not (e.is_stored or allow_streaming)]
    if missing:
        required_bytes = _count_pixels(missing) * channels
        with_arrays = not allow_streaming or required_bytes <= _compute_remaining_budget(entries)
        require_space(
            required_bytes * with_arrays + FILE_OVERHEAD_BYTES * len(missing),
            "choose a smaller --size",
        )
        _store_entries(missing, f"decoding {kind}", with_arrays)


def _store_entries(entries: Sequence[CacheEntry], label: str, with_arrays: bool = True) -> None:
    results = map_in_threads(lambda entry: entry.store(with_arrays), entries)
    for _ in track_progress(results, len(entries), label):
        pass


def _count_pixels(entries: Sequence[CacheEntry]) -> int:
    """Count the pixels from the headers, so that size errors are raised before decoding."""
    pixel_count, too_large = 0, []
    for entry in entries:
        try:
            size = images.read_image_size(entry.source)
            pixel_count += math.prod(entry.resolution.compute_working_size(size))
        except images.TooLargeError as error:
            too_large.append(f"{entry.source} cannot be used: {error}.")
        except images.DECODING_ERRORS:
            pass  # decoding reports the error
    raise_errors(too_large)
    return pixel_count
