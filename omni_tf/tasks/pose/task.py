"""The `Task` of pose estimation."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw

from omni_tf.config import Size
from omni_tf.config.settings import JOINT_HEAD, Settings, StudentSettings
from omni_tf.datasets.classes import Color
from omni_tf.datasets.dataset import Dataset
from omni_tf.datasets.external_masks import find_prediction_files
from omni_tf.datasets.samples import Prediction, PseudoLabel, Sample, rescale_points
from omni_tf.datasets.skeleton import SIDE_COLORS, Skeleton
from omni_tf.runtime.files import read_json, write_json
from omni_tf.runtime.messages import UserError
from omni_tf.tasks.pose.scores import PoseScorer, evaluate_joints
from omni_tf.tasks.pose.store import JointStore, quantize_confidences
from omni_tf.tasks.task import ERROR_COLOR, ExportOutputs, Task

if TYPE_CHECKING:
    from omni_tf.tasks.codec import Codec

WHITE = (255, 255, 255)


class Pose(Task):
    class_table, unit, encoding, suffix = Skeleton, "joints", "joints", ".json"
    min_agreement = 0.9  # rounding can switch a joint between two peaks of equal height
    classes: Skeleton

    def build_codec(self, settings: Settings) -> "Codec":
        from omni_tf.tasks.pose.codec import CellCodec, JointCodec

        codec_class = CellCodec if settings.head == JOINT_HEAD else JointCodec
        return codec_class(self.classes, settings)

    def open_store(self, directory: Path, student: StudentSettings) -> JointStore:
        return JointStore(directory, self.classes, student)

    def build_scorer(self, dataset: Dataset, samples: Sequence[Sample]) -> PoseScorer:
        return PoseScorer(self.classes.names)

    def evaluate_pseudo_label(
        self, label: PseudoLabel, sample: Sample
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return *evaluate_joints(label.values, sample), quantize_confidences(label.values)

    def build_count_rows(self, counts: np.ndarray) -> list[list[str]]:
        images = zip(self.classes.names, counts.sum(0).astype(int), strict=False)
        return [["joint", "images"], *([name, f"{count:,}"] for name, count in images)]

    def draw_labels(
        self, image: Image.Image, labels: np.ndarray, size: Size, opacity: float
    ) -> Image.Image:
        image, colors = image.copy(), self.classes.get_palette()
        draw, line_width = ImageDraw.Draw(image), max(1, round(max(image.size) / 128))
        points = _to_image_points(labels, size, image)
        for first, second in self.classes.bones:
            if first in points and second in points:
                color = colors[first] if colors[first] == colors[second] else WHITE
                draw.line([points[first], points[second]], color, line_width)
        for joint, point in points.items():
            draw.circle(point, 1.6 * line_width, colors[joint], "black")
        return image

    def draw_errors(self, image: Image.Image, prediction: Prediction) -> None:
        """Draw a line from each predicted joint to its ground truth."""
        sample, labels, ground_truth = prediction[:3]
        assert ground_truth is not None
        draw, (correct, scored) = ImageDraw.Draw(image), evaluate_joints(labels, sample)
        predicted_points = _to_image_points(labels, sample.size, image)
        true_points = _to_image_points(ground_truth, sample.size, image)
        for joint in np.flatnonzero(scored).tolist():
            color = WHITE if correct[joint] else ERROR_COLOR
            draw.line([true_points[joint], predicted_points[joint]], color, 2)
            draw.circle(predicted_points[joint], 5, color)

    def build_legend(self, is_overlay: bool) -> list[tuple[str, Color | None]]:
        palette = self.classes.get_palette()
        return [(f"{side or 'other'} joints", c) for side, c in SIDE_COLORS.items() if c in palette]

    def validate_prediction_options(self, options: object) -> None:
        if getattr(options, "min_area", None):
            raise UserError("--min-area has no effect on poses.")
        if getattr(options, "confidence", None):
            raise UserError("--confidence has no effect on poses, whose JSON always has it.")

    def write_prediction(self, labels: np.ndarray, file: Path) -> None:
        rows = (dict(zip(("x", "y", "confidence"), row, strict=True)) for row in labels.tolist())
        write_json(file, {"joints": dict(zip(self.classes.names, rows, strict=True))})

    def read_predictions(
        self, directory: Path, dataset: Dataset, samples: Sequence[Sample]
    ) -> Iterator[Prediction]:
        files = find_prediction_files(directory, dataset, samples)
        return (Prediction(sample, self._read_joints(files[sample.name])) for sample in samples)

    def _read_joints(self, file: Path) -> np.ndarray:
        try:
            joints = read_json(file)["joints"]
            return np.array([(joints[n]["x"], joints[n]["y"]) for n in self.classes.names], float)
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"{file} does not contain x and y for each joint: {error!r}."
            ) from error

    def decode_export_outputs(
        self, outputs: ExportOutputs, sample: Sample, size: Size, confidence: bool, min_area: int
    ) -> Prediction:
        ground_truth = sample.ground_truth.read_full_size() if sample.ground_truth else None
        joints = rescale_points(outputs["joints"][0], size, sample.size)
        return Prediction(sample, joints, ground_truth)

    def compute_agreement(
        self, outputs: ExportOutputs, expected: Prediction
    ) -> tuple[np.ndarray, float]:
        difference = np.abs(outputs["joints"][0] - expected.labels)
        return difference[:, :2].max(1) <= 0.5, float(difference[:, 2].mean())


def _to_image_points(
    joints: np.ndarray, size: Size, image: Image.Image
) -> dict[int, tuple[float, float]]:
    """Return the finite `joints` by index, rescaled from `size` to the pixels of `image`."""
    points = rescale_points(joints, size, (image.height, image.width))[:, :2].tolist()
    return {joint: (x, y) for joint, (x, y) in enumerate(points) if np.isfinite(x + y)}
