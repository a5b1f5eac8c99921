"""The `Task` of semantic segmentation."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from omni_tf.config import Size
from omni_tf.config.settings import Settings, StudentSettings
from omni_tf.datasets import cityscapes
from omni_tf.datasets.classes import VOID, ClassTable, Color
from omni_tf.datasets.dataset import Dataset
from omni_tf.datasets.decoding.masks import resize_nearest, to_palette_image
from omni_tf.datasets.samples import Prediction, PseudoLabel, Sample
from omni_tf.tasks.segmentation.objects import measure_objects, postprocess_prediction
from omni_tf.tasks.segmentation.saved_masks import read_saved_predictions
from omni_tf.tasks.segmentation.scores import CityscapesScorer, MaskScorer
from omni_tf.tasks.segmentation.store import MaskStore
from omni_tf.tasks.task import ERROR_COLOR, ExportOutputs, Task

if TYPE_CHECKING:
    from omni_tf.tasks.codec import Codec

FALSE_NEGATIVE_COLOR, WRONG_CLASS_COLOR = (40, 150, 255), (255, 215, 0)


class Segmentation(Task):
    class_table, unit, suffix = ClassTable, "pixels", ".png"
    min_agreement, can_suggest = 0.999, True

    def build_codec(self, settings: Settings) -> "Codec":
        from omni_tf.tasks.segmentation.codec import MaskCodec

        return MaskCodec(self.classes, settings)

    def open_store(self, directory: Path, student: StudentSettings) -> MaskStore:
        return MaskStore(directory, self.classes, student)

    def build_scorer(self, dataset: Dataset, samples: Sequence[Sample]) -> MaskScorer:
        if dataset.is_cityscapes and len(self.classes) == len(cityscapes.CLASSES):
            return CityscapesScorer(self.classes.names, samples)
        return MaskScorer(self.classes.names)

    def evaluate_pseudo_label(
        self, label: PseudoLabel, sample: Sample
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        assert sample.ground_truth
        channels = resize_nearest(label.values, sample.working_size)
        ground_truth = sample.ground_truth()
        return channels[..., 0] == ground_truth, ground_truth != VOID, channels[..., 1]

    def build_count_rows(self, counts: np.ndarray) -> list[list[str]]:
        pixels, images = counts.sum(0).astype(int), (counts > 0).sum(0)
        percentages = 100 * pixels / max(pixels.sum(), 1)
        rows = (
            [name, f"{pixels[n]:,}", f"{percentages[n]:.1f}", f"{images[n]:,}"]
            for n, name in [*enumerate(self.classes.names), (VOID, "void")]
        )
        return [["class", "pixels", "%", "images"], *rows]

    def draw_labels(
        self, image: Image.Image, labels: np.ndarray, size: Size, opacity: float
    ) -> Image.Image:
        mask = to_palette_image(labels, self.classes).resize(image.size, Image.Resampling.NEAREST)
        blended = Image.blend(image, mask.convert("RGB"), opacity)
        if opacity < 1 and self.classes.has_background:  # so that faint objects stay visible
            blended.paste(image, mask=Image.fromarray(np.asarray(mask) == self.classes.background))
        return blended

    def draw_errors(self, image: Image.Image, prediction: Prediction) -> None:
        labels, ground_truth = prediction.labels, prediction.ground_truth
        is_error = (labels != ground_truth) & (ground_truth != VOID)
        error_masks = {ERROR_COLOR: is_error}
        if self.classes.has_background:
            false_negatives = is_error & (labels == self.classes.background)
            false_positives = is_error & (ground_truth == self.classes.background)
            error_masks = {
                FALSE_NEGATIVE_COLOR: false_negatives,
                ERROR_COLOR: false_positives,
                WRONG_CLASS_COLOR: is_error & ~false_negatives & ~false_positives,
            }
        for color, pixels in error_masks.items():
            coverage = Image.fromarray(pixels).convert("L").resize(image.size, Image.Resampling.BOX)
            alpha = coverage.point(lambda level: min(255, 2 * level))  # so that thin errors show
            image.paste(color, mask=alpha)

    def build_legend(self, is_overlay: bool) -> list[tuple[str, Color | None]]:
        classes, palette = self.classes, self.classes.get_palette()
        transparent_class = classes.background if is_overlay and classes.has_background else None
        entries = [*enumerate(classes.names), (VOID, "void")]
        return [(name, None if n == transparent_class else palette[n]) for n, name in entries]

    def build_error_legend(self) -> dict[str, Color]:
        if not self.classes.has_background:
            return super().build_error_legend()
        legend = {"missed": FALSE_NEGATIVE_COLOR, "false alarm": ERROR_COLOR}
        return legend | {"wrong class": WRONG_CLASS_COLOR} if len(self.classes) > 2 else legend

    def validate_prediction_options(self, options: object) -> None:
        """Do nothing: all prediction options apply to masks."""

    def write_prediction(self, labels: np.ndarray, file: Path) -> dict[str, list[int]]:
        to_palette_image(labels, self.classes).save(file, compress_level=1)
        return measure_objects(labels, self.classes)

    def read_predictions(
        self, directory: Path, dataset: Dataset, samples: Sequence[Sample]
    ) -> Iterator[Prediction]:
        return read_saved_predictions(directory, dataset, samples)

    def decode_export_outputs(
        self, outputs: ExportOutputs, sample: Sample, size: Size, confidence: bool, min_area: int
    ) -> Prediction:
        labels = resize_nearest(outputs["labels"][0], sample.size)
        probabilities = resize_nearest(outputs["confidence"][0], sample.size)
        levels = np.rint(255 * probabilities).astype(np.uint8) if confidence else None
        ground_truth = sample.ground_truth.read_full_size() if sample.ground_truth else None
        prediction = Prediction(sample, labels, ground_truth, 0, levels)
        return postprocess_prediction(prediction, self.classes, min_area)

    def compute_agreement(
        self, outputs: ExportOutputs, expected: Prediction
    ) -> tuple[np.ndarray, float]:
        assert expected.confidence is not None
        mean_error = np.abs(outputs["confidence"][0] - expected.confidence / 255).mean()
        return (outputs["labels"][0] == expected.labels).ravel(), float(mean_error)
