"""The percentage of correct keypoints over a split."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from omni_tf.datasets.samples import Joints, Prediction, Sample
from omni_tf.tasks.task import Scorer, compute_ratios


def evaluate_joints(points: np.ndarray, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
    """Return two boolean arrays by joint: whether it is correct, and whether it is scored."""
    ground_truth = sample.ground_truth
    assert isinstance(ground_truth, Joints)
    distances = np.hypot(*(points[:, :2] - ground_truth.points).T)
    scored = np.isfinite(ground_truth.points[:, 0]) & (ground_truth.pck_threshold > 0)
    return scored & (distances <= ground_truth.pck_threshold), scored


class PoseScorer(Scorer):
    def __init__(self, joint_names: Sequence[str]) -> None:
        self.joint_names = joint_names
        self.counts = np.zeros((2, len(joint_names)), np.int64)
        self.by_image: list[np.ndarray] = []  # (correct, scored), summed over the joints

    def add_prediction(self, prediction: Prediction) -> None:
        counts = np.array(evaluate_joints(prediction.labels, prediction.sample), np.int64)
        self.counts += counts
        self.by_image.append(counts.sum(1, keepdims=True))

    def compute_scores(self) -> dict[str, Any]:
        return {
            "pck": compute_ratios(*self.counts.sum(1, keepdims=True))[0] or 0.0,
            "pck_per_joint": dict(zip(self.joint_names, compute_ratios(*self.counts), strict=True)),
        }
