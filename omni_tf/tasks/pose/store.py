"""Pseudo-labeled poses. NAME.json holds x, y and confidence by joint, in original image pixels."""

import numpy as np

from omni_tf.datasets.samples import (
    WEIGHT,
    Labels,
    PointLabels,
    PseudoLabel,
    Region,
    Sample,
    rescale_points,
)
from omni_tf.runtime.files import read_json, write_json
from omni_tf.tasks.store import LabelStore


def quantize_confidences(joints: np.ndarray) -> np.ndarray:
    return np.rint(255 * joints[:, WEIGHT].clip(0, 1)).astype(np.uint8)


class JointStore(LabelStore):
    SUFFIX = "json"
    ALL_SUFFIXES = (SUFFIX,)
    LABELS_CLASS = PointLabels

    def write_label(self, label: PseudoLabel) -> None:
        record = {"joints": label.values.round(4).tolist(), "scores": label.scores}
        write_json(self.get_path(label.sample.name), record)

    def _verify_files(self, name: str) -> None:
        read_json(self.get_path(name))

    def read_scores(self, name: str) -> dict[str, float]:
        return read_json(self.get_path(name))["scores"]

    def read_labels(self, sample: Sample) -> np.ndarray:
        return np.array(read_json(self.get_path(sample.name))["joints"])

    def compute_histogram(self, sample: Sample) -> np.ndarray:
        counts = np.zeros((256, 256), np.int64)
        counts[np.arange(len(self.classes)), quantize_confidences(self.read_labels(sample))] = 1
        return counts

    def _read_training_labels(
        self, sample: Sample, keep_table: np.ndarray, partial_mask: Labels | None, region: Region
    ) -> np.ndarray:
        if not self.student.reads_store:
            return np.zeros((len(self.classes), 3), np.float32)
        joints = rescale_points(self.read_labels(sample), sample.size, sample.working_size)
        joints[:, WEIGHT] = keep_table[np.arange(len(joints)), quantize_confidences(joints)]
        return joints.astype(np.float32)
