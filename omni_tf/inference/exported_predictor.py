"""Predicting with an export. Nothing here imports Keras or TensorFlow."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from omni_tf.config import Size
from omni_tf.config.settings import Levels, Views
from omni_tf.datasets.classes import ClassTable
from omni_tf.datasets.decoding.images import Resolution
from omni_tf.datasets.samples import Prediction, Sample
from omni_tf.runtime.messages import UserError
from omni_tf.runtime.parallel import CPU_COUNT
from omni_tf.tasks.catalog import get_task, parse_stored_classes

METADATA_KEY = "omni-tf"  # of the ONNX metadata entry with the classes, levels and min_area
MAX_OUTPUT_ELEMENTS = 500_000_000  # pixels times classes

Runner = Callable[[np.ndarray], dict[str, np.ndarray]]


def get_input_format(levels: Levels | None) -> tuple[int, str]:
    """Return the band count and the dtype of an export's input, as in the training images."""
    levels = levels or Levels()
    return levels.count or 3, "float32" if levels.ranges else "uint8"


def convert_to_input(pixels: np.ndarray, levels: Levels | None) -> np.ndarray:
    """Return values in the training images' bands and range that render as the RGB `pixels`."""
    if not (levels and levels.count):
        return pixels
    values = np.zeros((*pixels.shape[:2], levels.count), get_input_format(levels)[1])
    for channel, band in enumerate(levels.bands or range(1, levels.count + 1)):
        low, high = levels.ranges[channel % len(levels.ranges)] if levels.ranges else (0, 255)
        values[..., band - 1] = low + (high - low) / 255 * pixels[..., channel]
    return values


class ExportedPredictor:
    """Predicts like a `Predictor`, with an export that does the resizing and the tiling."""

    def __init__(
        self,
        runner: Runner,
        classes: ClassTable,
        levels: Levels | None,
        min_area: int = 0,
        size: Size | None = None,
    ) -> None:
        """`size` is the export's fixed input size, if it has one. Images are resized to it."""
        self.runner, self.classes, self.min_area, self.size = runner, classes, min_area, size
        self.resolution = Resolution(None, levels=levels)

    def iter_predictions(
        self, samples: Iterable[Sample], views: Views, confidence: bool = False
    ) -> Iterator[Prediction]:
        task = get_task(self.classes)
        for sample in samples:
            self.validate_size(sample.size, sample.name)
            outputs = self.runner(self.build_input(sample)[None])
            size = self.size or sample.size
            yield task.decode_export_outputs(outputs, sample, size, confidence, self.min_area)

    def validate_size(self, size: Size, name: object) -> None:
        if size[0] * size[1] * len(self.classes) > MAX_OUTPUT_ELEMENTS:
            raise UserError(
                f"{name} exceeds the limit of this export, which is "
                f"{MAX_OUTPUT_ELEMENTS // len(self.classes):,} pixels. Predict it with --run."
            )

    def build_input(self, sample: Sample) -> np.ndarray:
        pixels = sample.with_resolution(self.resolution).read_pixels()
        if size := self.size or (sample.working_size != sample.size and sample.size):
            pixels = np.asarray(Resolution(size).resize_image(Image.fromarray(pixels), size))
        return convert_to_input(pixels, self.resolution.levels)


def create_onnx_session(path: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # fatal only; errors are raised as exceptions
    options.intra_op_num_threads = CPU_COUNT  # the default ignores a container's CPU limit
    content = path.read_bytes()  # ONNX Runtime rejects a path that is not UTF-8
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def build_runner(session: Any) -> Runner:
    names = [output.name for output in session.get_outputs()]
    return lambda image: dict(zip(names, session.run(names, {"image": image}), strict=True))


def open_export(path: Path) -> ExportedPredictor:
    """Open an ONNX file that `export` wrote. It needs no other file."""
    if not path.is_file():
        raise UserError(f"{path} does not exist. `omni-tf export --format onnx` writes one.")
    try:
        session = create_onnx_session(path)
    except Exception as error:  # ONNX Runtime's errors have no common base class
        raise UserError(f"{path} is damaged, or is not an ONNX file: {error}") from error
    try:
        metadata = json.loads(session.get_modelmeta().custom_metadata_map[METADATA_KEY])
        classes, levels = parse_stored_classes(metadata), Levels.from_json(metadata["levels"])
        min_area = metadata["min_area"]
    except (KeyError, ValueError, TypeError):
        raise UserError(
            f"{path} does not list its classes. Write it again with `omni-tf export --format onnx`."
        ) from None
    return ExportedPredictor(build_runner(session), classes, levels, min_area)
