"""Cityscapes (Cordts et al., 2016): its labels, and the thesis's split."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from omni_tf.datasets.classes import VOID, ClassTable, Color, Label
from omni_tf.datasets.dataset import Example
from omni_tf.runtime.files import compute_fingerprint


class CityscapesClass(NamedTuple):
    label_id: int
    name: str
    category: str
    color: Color
    instance_size: float = 0  # the benchmark's mean, in pixels; iIoU weights by it


# In the order of their trainIds. All other labelIds are void.
CLASSES = (
    CityscapesClass(7, "road", "flat", (128, 64, 128)),
    CityscapesClass(8, "sidewalk", "flat", (244, 35, 232)),
    CityscapesClass(11, "building", "construction", (70, 70, 70)),
    CityscapesClass(12, "wall", "construction", (102, 102, 156)),
    CityscapesClass(13, "fence", "construction", (190, 153, 153)),
    CityscapesClass(17, "pole", "object", (153, 153, 153)),
    CityscapesClass(19, "traffic light", "object", (250, 170, 30)),
    CityscapesClass(20, "traffic sign", "object", (220, 220, 0)),
    CityscapesClass(21, "vegetation", "nature", (107, 142, 35)),
    CityscapesClass(22, "terrain", "nature", (152, 251, 152)),
    CityscapesClass(23, "sky", "sky", (70, 130, 180)),
    CityscapesClass(24, "person", "human", (220, 20, 60), 3462.4756337644),
    CityscapesClass(25, "rider", "human", (255, 0, 0), 3930.4788056518),
    CityscapesClass(26, "car", "vehicle", (0, 0, 142), 12794.0202738185),
    CityscapesClass(27, "truck", "vehicle", (0, 0, 70), 27855.1264367816),
    CityscapesClass(28, "bus", "vehicle", (0, 60, 100), 35732.1511111111),
    CityscapesClass(31, "train", "vehicle", (0, 80, 100), 67583.7075812274),
    CityscapesClass(32, "motorcycle", "vehicle", (0, 0, 230), 6298.7200839748),
    CityscapesClass(33, "bicycle", "vehicle", (119, 11, 32), 4672.3249222261),
)
LABEL_ID_COUNT = 34
BLACK_IMAGE_NAME = "troisdorf_000000_000073"
IMAGE_SUFFIX, MASK_SUFFIX = "_leftImg8bit", "_gtFine_labelIds"
INSTANCES_SUFFIX = "_gtFine_instanceIds"
THESIS_SPLIT = (2416, 704, 352)  # of 3,475

TO_LABEL_ID = np.zeros(256, np.uint8)
TO_LABEL_ID[: len(CLASSES)] = [c.label_id for c in CLASSES]
TO_TRAIN_ID = np.full(256, VOID, np.uint8)
TO_TRAIN_ID[TO_LABEL_ID[: len(CLASSES)]] = range(len(CLASSES))


def build_class_table(background: bool = False) -> ClassTable:
    """Return the classes of labelIds masks.

    With `background`, all labels that the benchmark ignores form a 20th class, as in the thesis.
    """
    ignored = sorted(set(range(LABEL_ID_COUNT)) - {c.label_id for c in CLASSES})
    labels = [Label(c.name, c.label_id, c.color) for c in CLASSES]
    labels += [Label("background", value, (0, 0, 0), void=not background) for value in ignored]
    return ClassTable(labels, "Cityscapes' labelIds")


def build_thesis_split(examples: Sequence[Example]) -> list[list[Example]]:
    """Shuffle the finely labeled images into train, val and test, in the thesis's proportions."""
    order = sorted(examples, key=lambda example: compute_fingerprint("thesis", example.image.name))
    ends = np.cumsum([max(1, len(order) * count // 3475) for count in THESIS_SPLIT])
    subsets = (order[start:end] for start, end in zip([0, *ends], ends, strict=False))
    return [sorted(subset, key=lambda example: example.name) for subset in subsets]
