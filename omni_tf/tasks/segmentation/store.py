"""Pseudo-labeled masks, as PNG files.

NAME.png holds the labels, NAME.confidence.png their probabilities in 255ths, and NAME.soft.png the
next two classes with theirs. The last exists only once a student has needed it.
"""

import json
import math
from functools import cached_property

import numpy as np
from PIL import Image, PngImagePlugin

from omni_tf.datasets.classes import VOID
from omni_tf.datasets.decoding.masks import count_pairs, resize_nearest, to_palette_image
from omni_tf.datasets.samples import FULL_REGION, Labels, PixelLabels, PseudoLabel, Region, Sample
from omni_tf.runtime.files import append_suffix, write_atomically
from omni_tf.runtime.messages import UserError
from omni_tf.tasks.store import LabelStore

# The label channels of a training batch. A teacher outputs those from LABEL_CHANNEL on.
STATUS_CHANNEL = 0  # 0 where the stored label is kept, FILTERED where not, VOID on padding
PARTIAL_MASK_CHANNEL = 1  # the code of the classes that the annotations allow, or VOID
LABEL_CHANNEL, CONFIDENCE_CHANNEL = 2, 3
SOFT_CLASS_CHANNELS, SOFT_LEVEL_CHANNELS = (LABEL_CHANNEL, 4, 5), (CONFIDENCE_CHANNEL, 6, 7)
FILTERED = 1

MEMMAP_THRESHOLD_PIXELS = 2**20
UNPACKED_DIRECTORY = ".unpacked"  # decoded copies of large labels; deleted after training
SCORES_KEY = "omni-tf scores"  # the key of a text chunk in NAME.png


class MaskStore(LabelStore):
    SUFFIX = "png"
    ALL_SUFFIXES = SUFFIX, "confidence.png", "soft.png"
    LABELS_CLASS = PixelLabels

    @cached_property
    def channels_by_suffix(self) -> dict[str, int | slice]:
        """Return the teacher's output channels by suffix, for the files that `student` reads."""
        student = self.student
        channels: dict[str, int | slice] = {self.SUFFIX: 0}
        if student.filters_labels or student.temperature:
            channels["confidence.png"] = 1
        if student.temperature:
            channels["soft.png"] = slice(2, 6)
        return channels if student.reads_store else {}

    def write_label(self, label: PseudoLabel) -> None:
        # Confidences are small, and let a later student filter without relabeling.
        channels_by_suffix = self.channels_by_suffix | {"confidence.png": 1}
        for suffix, channel_index in list(channels_by_suffix.items())[1:]:
            with write_atomically(self.get_path(label.sample.name, suffix)) as temporary_path:
                image = Image.fromarray(np.ascontiguousarray(label.values[..., channel_index]))
                image.save(temporary_path, compress_level=1)
        png_info = PngImagePlugin.PngInfo()
        png_info.add_text(SCORES_KEY, json.dumps(label.scores))
        with write_atomically(self.get_path(label.sample.name)) as temporary_path:
            image = to_palette_image(label.values[..., 0], self.classes)
            image.save(temporary_path, compress_level=1, pnginfo=png_info)

    def _verify_files(self, name: str) -> None:
        for suffix in self.channels_by_suffix:
            with Image.open(self.get_path(name, suffix)) as image:
                image.verify()

    def read_scores(self, name: str) -> dict[str, float]:
        with Image.open(self.get_path(name)) as image:
            if SCORES_KEY not in image.info:
                raise UserError(
                    f"{self.get_path(name)} has been edited. Move it to the --partial-masks "
                    "directory, or to the directory of the ground-truth masks."
                )
            return json.loads(image.info[SCORES_KEY])

    def read_labels(self, sample: Sample) -> np.ndarray:
        return self._read_channels(sample)[..., 0]

    def compute_histogram(self, sample: Sample) -> np.ndarray:
        channels = self._read_channels(sample)
        return count_pairs(channels[..., 0], channels[..., min(1, channels.shape[-1] - 1)])

    def _read_channels(self, sample: Sample, region: Region = FULL_REGION) -> np.ndarray:
        """Return the stored channels (H, W, C) of `region`, at `sample.working_size`.

        For a student with only online pseudo-labels, this is a single channel of zeros.
        """
        arrays = []
        for suffix in self.channels_by_suffix:
            with Image.open(self.get_path(sample.name, suffix)) as image:
                channels = np.atleast_3d(np.asarray(image))
                arrays.append(resize_nearest(channels, sample.working_size)[region])
        return np.dstack(arrays or [np.zeros(sample.working_size, np.uint8)[region]])

    def _load_memmap(self, sample: Sample) -> np.ndarray:
        """Return the decoded labels as a memory map, so that a crop needs no PNG decoding."""
        path = self.directory / UNPACKED_DIRECTORY / append_suffix(sample.name, ".npy")
        if not path.exists():
            with write_atomically(path) as temporary_path:
                np.save(temporary_path, self._read_channels(sample))
        return np.load(path, mmap_mode="r")

    def _read_training_labels(
        self, sample: Sample, keep_table: np.ndarray, partial_mask: Labels | None, region: Region
    ) -> np.ndarray:
        is_large = math.prod(sample.working_size) > MEMMAP_THRESHOLD_PIXELS
        # An image that is not in the cache already exceeds the disk budget.
        if is_large and self.channels_by_suffix and sample.cache_entry.is_stored:
            stored = self._load_memmap(sample)[region]
        else:
            stored = self._read_channels(sample, region)
        status = np.zeros(stored.shape[:2], np.uint8)
        if stored.shape[-1] > 1:
            status[~keep_table[stored[..., 0], stored[..., 1]]] = FILTERED
        annotated = partial_mask(region) if partial_mask else np.full_like(status, VOID)
        return np.dstack([status, annotated, stored])
