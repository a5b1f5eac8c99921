"""Verifying that an export's outputs match those of the Keras model."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from omni_tf.config import Size
from omni_tf.config.settings import Levels, Settings, Views
from omni_tf.datasets.dataset import Example
from omni_tf.datasets.decoding.cache import InMemoryImage
from omni_tf.datasets.decoding.images import DECODING_ERRORS, DecodedImage, Resolution, read_values
from omni_tf.datasets.decoding.masks import resize_nearest
from omni_tf.datasets.readers.demo.street import draw_street
from omni_tf.datasets.samples import Prediction, Sample
from omni_tf.exporting.graph import preprocess_image
from omni_tf.inference.exported_predictor import Runner, convert_to_input, get_input_format
from omni_tf.inference.predictor import Predictor
from omni_tf.runtime.logs import log_status
from omni_tf.runtime.messages import UserError
from omni_tf.runtime.startup import capture_stderr
from omni_tf.tasks.catalog import get_task
from omni_tf.tasks.task import ExportOutputs, Task

MAX_CONFIDENCE_DIFFERENCE = 0.005
MAX_TEST_SIDE = 1024  # of the test images for an export that takes any size


def verify_export(
    runner: Runner, predictor: Predictor, image_path: Path, image_size: Size, size: Size | None
) -> list[str]:
    """Compare `runner` with `predictor` on variants of an image, and return its output names.

    `size` is the export's fixed input size, if it has one.
    """
    sizes = [size] if size else _choose_test_sizes(image_size)
    images = _build_test_inputs(image_path, sizes, predictor.settings)
    with capture_stderr():  # the runtimes log banners
        outputs = [runner(image[None]) for image in images]
    expected = predict_with_keras(images, predictor)
    _validate_agreement(outputs, expected, get_task(predictor.codec.classes))
    return sorted(outputs[0])


def _choose_test_sizes(image_size: Size) -> list[Size]:
    """Return `image_size`, limited to MAX_TEST_SIDE, and a size with another aspect ratio."""
    scale = min(1, MAX_TEST_SIDE / max(image_size))
    height, width = (max(1, round(side * scale)) for side in image_size)
    return [(height, width), (height + 1, width // 2 + 1)]


def _build_test_inputs(
    image_path: Path, sizes: Sequence[Size], settings: Settings
) -> list[np.ndarray]:
    """Return inputs from the image at `image_path`, or a synthetic one if that is unreadable."""
    levels = settings.levels or Levels()
    band_count, dtype = get_input_format(settings.levels)
    try:
        values = read_values(image_path, bool(levels.bands)) if levels.count else None
        if values is None or values.shape[2] != band_count:
            entry = InMemoryImage.from_file(image_path, Resolution(None, levels=levels))
            values = convert_to_input(entry.read_array(), levels)
    except (UserError, *DECODING_ERRORS):
        values = convert_to_input(np.asarray(draw_street(0)[0]), levels)
    variants = values.astype(dtype), values[:, ::-1].astype(dtype)
    return [
        np.ascontiguousarray(resize_nearest(image, size)) for size in sizes for image in variants
    ]


def predict_with_keras(images: Sequence[np.ndarray], predictor: Predictor) -> list[Prediction]:
    """Predict with the export's preprocessing, whose rounding may differ from Pillow's."""
    samples = []
    for image in images:
        pixels, _, working_size = preprocess_image(image, predictor.settings)
        height, width = working_size.numpy().astype(int)
        pixels = pixels.numpy()[:height, :width].astype(np.uint8)
        decoded = DecodedImage(pixels, (image.shape[0], image.shape[1]), np.empty(0))
        entry = InMemoryImage(Path(), predictor.resolution, decoded)
        samples.append(Sample(Example("verification", Path()), entry))
    # One at a time, since several would be encoded on threads, which `tf.device` does not affect.
    return [next(predictor.iter_predictions([s], Views(), confidence=True)) for s in samples]


def _validate_agreement(
    outputs: Sequence[ExportOutputs], expected: Sequence[Prediction], task: Task
) -> None:
    """Log the agreement of `outputs` with `expected`, or raise if it is below the tolerance."""
    matches, differences = zip(*map(task.compute_agreement, outputs, expected), strict=True)
    fraction = np.concatenate(matches).mean()
    text = f"agrees with Keras on {fraction:.3%} of the {task.unit}"
    if not (fraction >= task.min_agreement and max(differences) <= MAX_CONFIDENCE_DIFFERENCE):
        raise UserError(
            f"The export {text}, and confidences differ by up to {max(differences):.4f}. That "
            "exceeds the tolerance, so nothing was written. Try another --format."
        )
    log_status("checked", f"{text} in {len(expected)} images")
