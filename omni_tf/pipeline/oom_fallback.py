"""The specs to fall back on when a batch does not fit the device's memory.

A smaller batch is another spec, which trains from step 0. So config.json describes what was
trained, each batch follows from seed and step, and a control has its student's batch size.
"""

from collections.abc import Sequence
from dataclasses import replace

from omni_tf.config.pipeline import StageConfig
from omni_tf.config.recipes import FINE_TUNING
from omni_tf.config.settings import SIZE_MULTIPLE
from omni_tf.runtime.backend import get_device
from omni_tf.runtime.distributed import get_cluster
from omni_tf.storage import ModelDirectory, ModelSpec, RunDirectory

PLANNED_BATCH_KEY = "planned_batch_size"  # in device.json


def list_fallback_specs(spec: ModelSpec, stage: StageConfig) -> list[ModelSpec]:
    """Return `spec`, followed by its versions with the batch size halved again and again."""
    specs, device_count = [spec], get_device().count
    if stage.has_fixed_batch_size or get_cluster().host_count > 1:  # other hosts cannot restart
        return specs
    while spec.settings.batch_size >= 4:
        spec = _build_half_batch_spec(spec, keeps_steps=stage.has_fixed_steps)
        if any(size % device_count for size in spec.settings.get_sub_batch_sizes(spec.student)):
            break
        specs.append(spec)
    return specs


def _build_half_batch_spec(spec: ModelSpec, keeps_steps: bool) -> ModelSpec:
    """Return `spec` with half the batch size and, unless `keeps_steps`, as many images seen."""
    settings, distillation = spec.settings, spec.distillation
    batch_size = settings.batch_size // 2
    steps = settings.steps if keeps_steps else settings.steps * settings.batch_size // batch_size
    if distillation:
        # A chain's control also takes the earlier students' steps, at this batch size.
        control = distillation.control
        control = replace(control, steps=control.steps * steps // settings.steps)
        distillation = replace(distillation, control=control)
    settings = replace(settings, batch_size=batch_size, steps=steps)
    return replace(spec, settings=settings, distillation=distillation)


def find_started_spec(run: RunDirectory, specs: Sequence[ModelSpec]) -> ModelSpec:
    """Return the one of `specs` that a previous command has trained with, or else the first."""
    # This includes hidden directories, in which --overwrite trains.
    directories = (path.parent for path in run.path.glob("*/device.json"))
    models = [ModelDirectory(directory.name, directory) for directory in directories]
    for spec in specs:
        for model in (m for m in models if m.has_training_state and m.matches_spec(spec)):
            planned_batch_size = model.read_device_metadata().get(PLANNED_BATCH_KEY)
            if spec is specs[0] or planned_batch_size == specs[0].settings.batch_size:
                return spec
    return specs[0]


def format_oom_hint(spec: ModelSpec) -> str:
    """Return the flags with which this training takes less memory."""
    settings = spec.settings
    height, width = (
        SIZE_MULTIPLE * max(1, round(0.7 * side / SIZE_MULTIPLE)) for side in settings.input_size
    )
    flags = [f"{'--crop' if settings.crop else '--size'} {height}x{width}"]
    if (half_batch_size := settings.batch_size // 2) >= 1 + (spec.role != "teacher"):
        flags.insert(0, f"--batch-size {half_batch_size}")
    # In `run`, these flags apply only to the teacher and to fine-tuning.
    is_set_by_run = spec.role == "teacher" or settings.recipe == FINE_TUNING
    return f"Try {'' if is_set_by_run else 'distill with '}{', or '.join(flags)}."
