"""The three roles: a teacher, a student, and the student's control.

The control gets the student's training without the unlabeled images, so that a gain from training
longer is not attributed to those images.
"""

from collections.abc import Sequence
from dataclasses import replace

from omni_tf.config.pipeline import PipelineConfig, StageConfig
from omni_tf.config.settings import Settings
from omni_tf.pipeline.model_training import train_model
from omni_tf.pipeline.oom_fallback import find_started_spec, list_fallback_specs
from omni_tf.pipeline.preparation import PreparedData
from omni_tf.runtime.files import compute_fingerprint
from omni_tf.storage import ModelDirectory, ModelSpec, RunDirectory
from omni_tf.storage.model_spec import Control, Distillation
from omni_tf.storage.naming import choose_control_name, choose_model_name, format_repeat_name


def train_teacher(
    data: PreparedData,
    stage: StageConfig,
    config: PipelineConfig,
    run: RunDirectory,
    initial: ModelDirectory | None = None,
) -> ModelDirectory:
    """Train a model on the labeled images alone, from the weights of `initial` if it is given."""
    spec = ModelSpec(
        "teacher", stage.settings, start=initial.to_weights_source() if initial else None
    )
    specs, first_number = list_fallback_specs(spec, stage), 2 if initial else 1
    started = find_started_spec(run, specs)
    name = stage.name or choose_model_name(run, started, first_number, config.overwrite)
    return train_model(data, specs, config, run, name)


def train_students(
    data: PreparedData,
    stages: Sequence[StageConfig],
    config: PipelineConfig,
    run: RunDirectory,
    teachers: Sequence[ModelDirectory],
    seed_count: int,
) -> list[ModelDirectory]:
    """Train the chain of students once for each seed, and return them with their controls."""
    first_chain = _train_chain(data, stages, config, run, teachers)
    models, first_seed = list(first_chain), first_chain[0].spec.settings.seed
    for index in range(1, seed_count):
        names = [format_repeat_name(model, index + 1) for model in first_chain]
        reseeded = [stage.with_settings(seed=first_seed + index) for stage in stages]
        models += _train_chain(data, reseeded, config, run, teachers, names)
    return models


def _train_chain(
    data: PreparedData,
    stages: Sequence[StageConfig],
    config: PipelineConfig,
    run: RunDirectory,
    teachers: Sequence[ModelDirectory],
    names: Sequence[str] = (),
) -> list[ModelDirectory]:
    """Train students that each teach the next. `names` has one for each model, or none."""
    models, remaining_names = [], iter(names)
    for index, stage in enumerate(stages):
        specs = list_fallback_specs(build_student_spec(data, stage, run, teachers), stage)
        spec = find_started_spec(run, specs)
        name = next(remaining_names, stage.name) or choose_model_name(
            run, spec, spec.round, config.overwrite, chain_length=len(stages) - index
        )
        student = train_model(data, specs, config, run, name)
        models.append(student)
        if config.has_control:
            models.append(train_control(data, student, config, run, next(remaining_names, None)))
        teachers = [student]
    return models


def train_control(
    data: PreparedData,
    student: ModelDirectory,
    config: PipelineConfig,
    run: RunDirectory,
    requested_name: str | None = None,
) -> ModelDirectory:
    """Train for the student's steps, from its initial weights, on the labeled images alone."""
    spec = student.spec.control
    name, overwrite = choose_control_name(run, student, config.overwrite)
    if requested_name and not any(model.matches_spec(spec) for model in run.list_models()):
        name, overwrite = requested_name, config.overwrite
    return train_model(data, [spec], replace(config, overwrite=overwrite), run, name)


def build_student_spec(
    data: PreparedData, stage: StageConfig, run: RunDirectory, teachers: Sequence[ModelDirectory]
) -> ModelSpec:
    """Return everything that identifies a student: its stage, teachers and unlabeled images."""
    assert stage.student
    mask_digests = {name: mask.digests for name, mask in data.pool.annotations.items()}
    pool_digests = [(s.name, s.digest, mask_digests.get(s.name)) for s in data.pool.samples]
    initial = teachers[0] if stage.from_teacher else None
    distillation = Distillation(
        round=1 + max(teacher.spec.round for teacher in teachers),
        teachers={teacher.name: teacher.digest for teacher in teachers},
        student=stage.student,
        views=stage.views,
        select=stage.select,
        keep=stage.count_kept_images(len(data.pool.samples)),
        unlabeled=compute_fingerprint(pool_digests),
        pool=data.pool.max_count,
        control=_build_control(run, stage.settings, initial),
    )
    start = initial.to_weights_source() if initial else None
    return ModelSpec("student", stage.settings, distillation, start)


def _build_control(
    run: RunDirectory, settings: Settings, initial: ModelDirectory | None
) -> Control:
    """Return the control's steps and start. It never starts from a student's weights."""
    if not (initial and initial.spec.distillation):
        return Control(settings.steps, initial.to_weights_source() if initial else None)
    previous = initial.spec.control
    matching = [model for model in run.list_finished_models() if model.matches_spec(previous)]
    if matching and previous.settings.frozen != settings.frozen:  # such steps cannot be summed
        return Control(settings.steps, matching[0].to_weights_source())
    return Control(settings.steps + previous.settings.steps, previous.start)


def get_last_student(models: Sequence[ModelDirectory]) -> ModelDirectory:
    """Return the end of the first seed's chain."""
    students = [model for model in models if model.spec.student]
    return max(students, key=lambda model: model.spec.round)
