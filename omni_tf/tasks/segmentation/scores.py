"""Segmentation scores over a split, and the Cityscapes benchmark's category IoU and iIoU."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from omni_tf.datasets.cityscapes import CLASSES, INSTANCES_SUFFIX, MASK_SUFFIX, TO_LABEL_ID
from omni_tf.datasets.decoding import images
from omni_tf.datasets.decoding.masks import count_pairs
from omni_tf.datasets.samples import Prediction, Sample
from omni_tf.runtime.messages import UserError
from omni_tf.tasks.task import Scorer, average_defined_values, compute_ratios

CATEGORIES = {
    category: [c.label_id for c in CLASSES if c.category == category]
    for category in dict.fromkeys(c.category for c in CLASSES)
}
INSTANCE_CLASSES = {c.label_id: c for c in CLASSES if c.instance_size}
SCORED_IDS = [c.label_id for c in CLASSES]
# A caravan or trailer is never scored, but predicting one counts as predicting a vehicle in iIoU.
INSTANCE_CATEGORIES = {"human": CATEGORIES["human"], "vehicle": [*CATEGORIES["vehicle"], 29, 30]}
MIN_INSTANCE_ID = 1001  # instanceIds are 1000 x labelId + an index; crowds have the bare labelId


class MaskScorer(Scorer):
    """Accumulates one integer confusion matrix, and the thesis's soft score per image."""

    def __init__(self, class_names: Sequence[str]) -> None:
        self.class_names = class_names
        # Rows are true classes. The extra column counts void predictions, as false negatives.
        self.confusion = np.zeros((len(class_names), len(class_names) + 1), np.int64)
        self.soft_accuracies: list[float] = []
        self.by_image: list[np.ndarray] = []  # (intersection, union) by class

    def add_prediction(self, prediction: Prediction) -> None:
        assert prediction.ground_truth is not None
        class_count = len(self.class_names)
        pairs = count_pairs(prediction.ground_truth, prediction.labels)[:class_count]
        self.confusion += np.column_stack([pairs[:, :class_count], pairs[:, class_count:].sum(1)])
        self.by_image.append(compute_overlaps(pairs))
        if valid_count := pairs.sum():
            self.soft_accuracies.append(prediction.soft_intersection / valid_count)

    def compute_scores(self) -> dict[str, Any]:
        """Return the scores as fractions.

        A class whose ratio is 0 / 0 is None and left out of that mean.
        """
        intersection = np.diag(self.confusion)
        actual, predicted = self.confusion.sum(1), self.confusion.sum(0)[:-1]
        iou = compute_ratios(intersection, actual + predicted - intersection)
        precision = compute_ratios(intersection, predicted)
        recall = compute_ratios(intersection, actual)
        # Pooled over classes, FP = FN = pixels - TP, so both scores follow from TP / pixels.
        dice = np.array(self.soft_accuracies)
        jaccard = dice / (2 - dice)
        return {
            "miou": average_defined_values(iou),
            "iou": self._index_by_class(iou),
            "dice": self._index_by_class(compute_ratios(2 * intersection, actual + predicted)),
            "class_precision": self._index_by_class(precision),
            "class_recall": self._index_by_class(recall),
            "pixel_accuracy": float(intersection.sum() / actual.sum()),
            "precision": average_defined_values(precision),
            "recall": average_defined_values(recall),
            "pooled_iou": float(jaccard.mean()),
            "pooled_iou_std": float(jaccard.std()),
            "pooled_dice": float(dice.mean()),
            "pooled_dice_std": float(dice.std()),
            "confusion": self.confusion[:, :-1].tolist(),
        }

    def _index_by_class(self, values: Sequence[float | None]) -> dict[str, float | None]:
        return dict(zip(self.class_names, values, strict=True))


def compute_overlaps(pairs: np.ndarray) -> np.ndarray:
    """Return the intersection and the union by class, from a row of counts for each true class."""
    intersection = np.diag(pairs)
    return np.stack([intersection, pairs.sum(1) + pairs.sum(0)[: len(pairs)] - intersection])


def get_instances_path(mask: Path) -> Path:
    return mask.with_name(mask.name.replace(MASK_SUFFIX, INSTANCES_SUFFIX))


class CityscapesScorer(MaskScorer):
    def __init__(self, class_names: Sequence[str], samples: Sequence[Sample]) -> None:
        super().__init__(class_names)
        masks = (sample.example.mask for sample in samples if sample.example.mask)
        self.has_instances = all(get_instances_path(mask).exists() for mask in masks)
        self.id_confusion = np.zeros((256, 256), np.int64)  # in labelIds
        # The same over instance pixels, with each instance weighted to its class's mean size.
        self.weighted_confusion = np.zeros((256, 256))

    def add_prediction(self, prediction: Prediction) -> None:
        super().add_prediction(prediction)
        ground_truth, mask = prediction.ground_truth, prediction.sample.example.mask
        assert ground_truth is not None and mask
        label_ids = prediction.label_ids
        if label_ids is None:
            label_ids = TO_LABEL_ID[prediction.labels]
        self.id_confusion += count_pairs(TO_LABEL_ID[ground_truth], label_ids)
        if not self.has_instances:
            return
        instances = _read_instances(get_instances_path(mask), ground_truth.shape)
        is_instance = instances >= MIN_INSTANCE_ID
        pair_ids = instances[is_instance] * 256 + label_ids[is_instance]
        pairs, counts = np.unique(pair_ids, return_counts=True)
        cells = [(*divmod(pair, 256), n) for pair, n in zip(pairs.tolist(), counts, strict=True)]
        sizes: Counter[int] = Counter()
        for instance, _, pixels in cells:
            sizes[instance] += pixels
        for instance, predicted, pixels in cells:
            if instance_class := INSTANCE_CLASSES.get(instance // 1000):
                weight = instance_class.instance_size / sizes[instance]
                self.weighted_confusion[instance_class.label_id, predicted] += weight * pixels

    def compute_scores(self) -> dict[str, Any]:
        groups: dict[str, Any] = {"category_iou": (CATEGORIES, self.id_confusion)}
        if self.has_instances:
            classes = {c.name: [label_id] for label_id, c in INSTANCE_CLASSES.items()}
            groups["iiou"] = (classes, self.weighted_confusion)
            groups["category_iiou"] = (INSTANCE_CATEGORIES, self.weighted_confusion)
        result = super().compute_scores()
        for key, (members, matrix) in groups.items():
            result[key] = {name: self._compute_iou(ids, matrix) for name, ids in members.items()}
            result[f"mean_{key}"] = average_defined_values(list(result[key].values()))
        return result

    def _compute_iou(self, ids: Sequence[int], matrix: np.ndarray) -> float | None:
        """Return the IoU of `ids`. TP and FN come from `matrix`; FP are always unweighted."""
        rows = matrix[[i for i in SCORED_IDS if i in ids]]
        other_rows = self.id_confusion[[i for i in SCORED_IDS if i not in ids]]
        union = rows.sum() + other_rows[:, ids].sum()
        return float(rows[:, ids].sum() / union) if union else None


def _read_instances(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    try:
        with images.open_image(path) as image:
            instances = np.asarray(image).astype(np.int32)
    except images.DECODING_ERRORS as error:
        reason = images.describe_decoding_error(error)
        raise UserError(f"{path} cannot be read: {reason}.") from error
    if instances.shape != shape:
        raise UserError(f"{path} has the shape {instances.shape}, but its mask has {shape}.")
    return instances
