"""Labels and errors drawn over their images, and previews of a student's pseudo-labels."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from omni_tf.datasets.annotations import Annotation
from omni_tf.datasets.classes import VOID, ClassTable, Color
from omni_tf.datasets.decoding.masks import to_palette_image
from omni_tf.datasets.label_sets import list_members
from omni_tf.datasets.samples import Prediction, Sample
from omni_tf.datasets.weak_labels import SCRIBBLES
from omni_tf.runtime.files import read_json, write_atomically, write_json
from omni_tf.storage import ModelDirectory
from omni_tf.tasks.catalog import get_task
from omni_tf.tasks.store import LabelStore

THUMBNAIL_SIZE = (384, 384)
PREVIEW_COUNT = 4
CLICK_RADIUS, TAG_SIDE = 5, 20  # in a thumbnail; each tag is a square of its class's color


def render_thumbnail(sample: Sample) -> Image.Image:
    return sample.render_preview(THUMBNAIL_SIZE)


def render_labels(
    sample: Sample, labels: np.ndarray, classes: ClassTable, opacity: float = 1
) -> Image.Image:
    return get_task(classes).draw_labels(render_thumbnail(sample), labels, sample.size, opacity)


def render_ground_truth(sample: Sample, classes: ClassTable, opacity: float = 1) -> Image.Image:
    assert sample.ground_truth
    if isinstance(sample.ground_truth, Annotation) and not sample.ground_truth.is_dense:
        return _render_sparse_labels(render_thumbnail(sample), sample.ground_truth)
    return render_labels(sample, sample.ground_truth.read_full_size(), classes, opacity)


def _render_sparse_labels(image: Image.Image, annotation: Annotation) -> Image.Image:
    """Draw scribbles, clicks, boxes and tags on `image`, large enough to be seen."""
    classes, (clicks, boxes, tags, _) = annotation.classes, annotation.weak
    palette, scale = classes.get_palette(), image.height / annotation.image.size[0]

    def get_color(name: str) -> Color:
        return palette[(list_members(annotation.class_sets[name]) or [VOID])[0]]

    if annotation.kind == SCRIBBLES:
        strokes = to_palette_image(annotation(), classes).resize(image.size)
        image.paste(strokes.convert("RGB"), mask=Image.fromarray(np.asarray(strokes) != VOID))
    draw = ImageDraw.Draw(image)
    for *corners, name in boxes:
        draw.rectangle((scale * np.array(corners)).tolist(), outline=get_color(name), width=2)
    for x, y, name, _ in clicks:
        draw.circle((scale * (x + 0.5), scale * (y + 0.5)), CLICK_RADIUS, get_color(name), "white")
    for index, (name, _) in enumerate(tags):
        left = TAG_SIDE * index
        draw.rectangle((left, 0, left + TAG_SIDE, TAG_SIDE), get_color(name), "white")
    return image


def render_errors(prediction: Prediction, classes: ClassTable) -> Image.Image:
    """Return a dimmed image with the prediction's errors on it."""
    grayscale = render_thumbnail(prediction.sample).convert("L")
    image = grayscale.point(lambda level: level // 2).convert("RGB")
    get_task(classes).draw_errors(image, prediction)
    return image


def encode_jpeg(image: Image.Image) -> bytes:
    image.save(buffer := io.BytesIO(), "JPEG", quality=85, subsampling=0)
    return buffer.getvalue()


def save_previews(
    student: ModelDirectory,
    store: LabelStore,
    samples: Sequence[Sample],
    confidences: Sequence[float],
) -> None:
    """Save overlays of the pseudo-labels with the highest and the lowest `confidences`."""
    directory = student.path / "samples"
    order = np.argsort(confidences, kind="stable").tolist()
    lowest_indices = order[: min(PREVIEW_COUNT, len(order) // 2)]
    highest_indices = order[len(lowest_indices) :][::-1][:PREVIEW_COUNT]
    entries = []
    for kind, indices in ("most", highest_indices), ("least", lowest_indices):
        for rank, index in enumerate(indices, 1):
            sample, file, confidence = samples[index], f"{kind}-{rank}.jpg", confidences[index]
            overlay = render_labels(sample, store.read_labels(sample), store.classes, opacity=0.5)
            with write_atomically(directory / file) as temporary_path:
                overlay.save(temporary_path)
            entry = {"kind": kind, "file": file, "name": sample.name, "confidence": confidence}
            entries.append(entry)
    write_json(directory / "samples.json", entries, durable=True)


def read_previews(student: ModelDirectory) -> list[dict[str, Any]]:
    """Return the previews, each with JPEG bytes in `image`. An online student has none."""
    directory = student.path / "samples"
    entries = read_json(directory / "samples.json") if directory.exists() else []
    return [entry | {"image": (directory / entry["file"]).read_bytes()} for entry in entries]
