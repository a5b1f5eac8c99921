"""The tasks by name. No other module branches on the task."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from omni_tf.config.settings import POSE, SEGMENTATION, Settings
from omni_tf.datasets.classes import ClassTable
from omni_tf.tasks.pose.task import Pose
from omni_tf.tasks.segmentation.task import Segmentation
from omni_tf.tasks.task import Task

if TYPE_CHECKING:
    from omni_tf.tasks.codec import Codec

TASKS: dict[str, type[Task]] = {SEGMENTATION: Segmentation, POSE: Pose}


def get_task(classes: ClassTable) -> Task:
    return TASKS[classes.task](classes)


def build_codec(classes: ClassTable, settings: Settings) -> "Codec":
    return get_task(classes).build_codec(settings)


def parse_stored_classes(record: Mapping[str, Any]) -> ClassTable:
    """Return the classes or joints stored in the `record` of a run or an export."""
    return TASKS[record["task"]].class_table.from_json(record)
