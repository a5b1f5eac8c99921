"""Devices, and settings that are resolved without data or Keras."""

from omni_tf.config import DistillOptions, TrainOptions
from omni_tf.config.resolution.network import TrainingContext
from omni_tf.config.resolution.settings import build_student_settings, build_teacher_settings
from omni_tf.config.resolution.sizes import build_teacher_geometry
from omni_tf.runtime.backend import Device

H100 = Device("", 80 * 2**30, 9.0)
T4 = Device("", 15 * 2**30, 7.5)
SMALL_GPU = Device("", 4 * 2**30, 6.1)


def resolve_teacher(labeled_count=46, device=H100, image_size=(256, 512), class_count=2, **values):
    """Return the settings that `train` resolves from these option values."""
    options = TrainOptions(**values)
    geometry = build_teacher_geometry(options, "segmentation", [image_size])
    context = TrainingContext("segmentation", labeled_count, device, class_count=class_count)
    return build_teacher_settings(options, geometry, context)


def resolve_student(teacher, labeled_count=46, device=H100, round_number=1, **values):
    """Return the `Settings` and `StudentSettings` that `distill` resolves for `teacher`."""
    context = TrainingContext("segmentation", labeled_count, device)
    return build_student_settings(DistillOptions(**values), context, teacher, round_number)
