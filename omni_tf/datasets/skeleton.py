"""The joints of a pose data set, which replace its classes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from omni_tf.config.settings import POSE
from omni_tf.datasets.classes import ClassTable, Color, Label
from omni_tf.datasets.dataset import Example
from omni_tf.datasets.decoding.cache import CacheEntry
from omni_tf.datasets.decoding.images import Resolution
from omni_tf.datasets.loading import DecodedExamples, read_ground_truths
from omni_tf.datasets.samples import GroundTruth, Joints
from omni_tf.runtime.messages import format_truncated_list

PCK_RATIO = 0.2
SIDE_COLORS = {"left": (0, 170, 255), "right": (255, 110, 0), "": (90, 220, 90)}


class Skeleton(ClassTable):
    task = POSE
    matches_by_name = False

    def __init__(
        self, names: Sequence[str], bones: Sequence[Sequence[int]], origin: object
    ) -> None:
        super().__init__([Label(name, value) for value, name in enumerate(names)], origin)
        self.bones = [(first, second) for first, second in bones]
        indices = {_normalize_joint_name(name): index for index, name in enumerate(names)}
        # The index that each joint has after a horizontal flip.
        self.flip_indices = list(range(len(names)))
        self._sides, pairs_by_part = [""] * len(names), {}
        for index, name in enumerate(names):
            for body_part, right_name in _parse_left_joint(name):
                if right_name in indices and self.flip_indices[index] == index:
                    right = indices[right_name]
                    self.flip_indices[index], self.flip_indices[right] = right, index
                    self._sides[index], self._sides[right] = "left", "right"
                    pairs_by_part[body_part] = index, right
        self._torsos = []
        if {"hip", "shoulder"} <= pairs_by_part.keys():
            left_hip, right_hip = pairs_by_part["hip"]
            left_shoulder, right_shoulder = pairs_by_part["shoulder"]
            self._torsos = [(right_hip, left_shoulder), (left_hip, right_shoulder)]

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> ClassTable:
        return cls(record["classes"], record["bones"], "the run")

    @property
    def has_background(self) -> bool:
        return False

    @property
    def can_flip(self) -> bool:
        """Return whether any joints form a left-right pair; otherwise a flip mislabels sides."""
        return any(self._sides)

    def describe_flip(self) -> str:
        pairs = [
            f"{self.names[n]} and {self.names[right]}"
            for n, right in enumerate(self.flip_indices)
            if self._sides[n] == "left"
        ]
        if not pairs:
            return "No two joints are named as left and right, so images are never flipped."
        return f"A flip swaps {format_truncated_list(pairs, 20, '; ')}."

    def get_palette(self) -> list[Color]:
        """Return blue for the left joints, and orange for the right ones."""
        colors: list[Color] = [SIDE_COLORS[side] for side in self._sides]
        return colors + [(0, 0, 0)] * (256 - len(colors))

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"bones": self.bones}

    def compute_pck_threshold(self, points: np.ndarray) -> float:
        """Return the maximum error of a correct joint in pixels, or 0 if it is unknown."""
        annotated = points[np.isfinite(points[:, 0])]
        if not self._torsos:
            return PCK_RATIO * float(np.ptp(annotated, axis=0).max()) if len(annotated) else 0.0
        lengths = (
            float(np.hypot(*(points[hip] - points[shoulder]))) for hip, shoulder in self._torsos
        )
        return PCK_RATIO * next((length for length in lengths if np.isfinite(length)), 0.0)


def _normalize_joint_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _parse_left_joint(name: str) -> Iterator[tuple[str, str]]:
    """Yield the body part and the right counterpart for each parse of `name` as a left joint."""
    words = re.split(r"[\W_]+", name.casefold())
    for index in (index for index, word in enumerate(words) if word == "l"):
        yield (
            "".join(words[:index] + words[index + 1 :]),
            "".join([*words[:index], "r", *words[index + 1 :]]),
        )
    name = _normalize_joint_name(name)
    for pattern, right in ("left", "right"), ("^l", "r"), ("l$", "r"):
        if re.search(pattern, name):
            yield re.sub(pattern, "", name), re.sub(pattern, right, name)


@read_ground_truths.register
def _read_joints(
    skeleton: Skeleton,
    examples: Sequence[Example],
    images: Mapping[str, CacheEntry],
    resolution: Resolution,
    decoded: DecodedExamples,
) -> dict[str, GroundTruth]:
    ground_truths: dict[str, GroundTruth] = {}
    for example in (example for example in examples if example.name in images):
        image, points = images[example.name], np.array(example.joints)
        sides, working_size = np.array(image.size[::-1]), (image.shape[0], image.shape[1])
        # A joint may be slightly outside an image that crops its limb.
        is_outlier = (np.abs(points - sides / 2) > 2 * sides.max()).any(1)
        if outliers := np.flatnonzero(is_outlier).tolist():
            decoded.problems.append(
                f"{example.mask}, entry for {example.name}: {skeleton.names[outliers[0]]} at "
                f"{points[outliers[0]].tolist()} lies far outside the image of "
                f"{sides[0]}x{sides[1]}."
            )
        else:
            threshold = skeleton.compute_pck_threshold(points)
            ground_truths[example.name] = Joints(points, threshold, image.size, working_size)
    return ground_truths
