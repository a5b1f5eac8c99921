"""Write images and masks as a zip in CVAT's format "Segmentation mask 1.1"."""

import io
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from omni_tf.datasets.classes import BACKGROUND, ClassTable, normalize_name
from omni_tf.datasets.decoding.bands import read_stored_values
from omni_tf.datasets.decoding.images import Resolution, open_image
from omni_tf.datasets.readers.class_formats import compute_voc_color
from omni_tf.datasets.samples import Sample
from omni_tf.datasets.suggested_masks import LABELMAP_NAME


def write_cvat(
    path: Path, items: Iterable[tuple[str, Sample, np.ndarray]], classes: ClassTable
) -> None:
    """Write a zip to `path` from `items`, each a file stem, a sample and its class indices."""
    # CVAT's first label is a black `background`, which covers all unannotated pixels.
    foreground_indices = [
        n for n, name in enumerate(classes.names) if normalize_name(name) != BACKGROUND
    ]
    names = [BACKGROUND, *(re.sub(r"^#|:", "_", classes.names[n]) for n in foreground_indices)]
    colors = [(0, 0, 0), *(classes.get_palette()[n] for n in foreground_indices)]
    if len(set(colors)) < len(colors):
        colors = [compute_voc_color(n) for n in range(len(names))]
    to_index = np.zeros(256, np.uint8)
    to_index[foreground_indices] = range(1, len(names))

    with zipfile.ZipFile(path, "w") as archive:
        lines = ("{}:{},{},{}::".format(n, *color) for n, color in zip(names, colors, strict=True))
        archive.writestr(LABELMAP_NAME, "\n".join(["# label:color_rgb:parts:actions", *lines, ""]))
        stems = []
        for stem, sample, labels in items:
            stems.append(stem)
            suffix, content = _encode_portable_image(sample)
            archive.writestr(f"JPEGImages/{stem}{suffix}", content)
            # SegmentationObject has one object per class.
            object_colors = map(compute_voc_color, range(len(names)))
            for directory_suffix, palette in ("Class", colors), ("Object", object_colors):
                mask = Image.fromarray(to_index[labels])
                mask.putpalette([channel for color in palette for channel in color])
                archive.writestr(f"Segmentation{directory_suffix}/{stem}.png", _encode_png(mask))
        archive.writestr("ImageSets/Segmentation/default.txt", "\n".join([*stems, ""]))


def _encode_portable_image(sample: Sample) -> tuple[str, bytes]:
    """Return the suffix and bytes of the image, re-encoded unless every tool shows it upright."""
    path, levels = sample.example.image, sample.cache_entry.resolution.levels
    has_ranges, has_bands = bool(levels and levels.ranges), bool(levels and levels.bands)
    if not has_ranges and not read_stored_values(path, has_bands):
        with open_image(path) as image:
            suffix = {"JPEG": ".jpg", "PNG": ".png"}.get(image.format or "")
            is_portable = image.mode in ("RGB", "L") and image.size[::-1] == sample.size
            if suffix and is_portable and image.getexif().get(0x0112, 1) == 1:  # the orientation
                return suffix, path.read_bytes()
        if levels and levels.count == 3:  # --bands applies again when the export is read
            sample = Sample.from_example(sample.example, Resolution(None))
    return ".png", _encode_png(sample.render_preview())


def _encode_png(image: Image.Image) -> bytes:
    image.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()
