"""The names of new models: teacher, teacher2, student1, control1, student1-seed2 and so on."""

import itertools

from omni_tf.config.settings import FAST
from omni_tf.runtime.messages import UserError
from omni_tf.storage import ModelDirectory, ModelSpec, RunDirectory


def choose_model_name(
    run: RunDirectory,
    spec: ModelSpec,
    number: int = 1,
    overwrite: bool = False,
    chain_length: int = 1,
) -> str:
    """Return the name of the model with `spec`, or else the first unused name from `number` on.

    With `overwrite`, the names of models in the same round count as unused. `chain_length` is the
    number of models of this role that the command trains.
    """
    models = run.list_models()
    matching = [model for model in models if model.matches_spec(spec)]
    if matching:
        return matching[0].name
    candidates = [
        model.name
        for model in models
        if model.spec.role == spec.role and model.has_training_state and not model.is_seed_repeat
    ]
    if overwrite and len(candidates) > number + chain_length - 1:
        raise UserError(f"--overwrite could mean {' or '.join(candidates)}; add --name.")
    replaceable_names = {
        model.name for model in models if overwrite and model.spec.round == spec.round
    }
    used_names = {model.name for model in models if model.has_training_state} - replaceable_names
    names = (f"{spec.role}{n}" for n in itertools.count(number))
    names = ("teacher" if name == "teacher1" else name for name in names)
    return next(name for name in names if name not in used_names)


def choose_control_name(
    run: RunDirectory, student: ModelDirectory, overwrite: bool
) -> tuple[str, bool]:
    """Return the control's name, and whether to replace it.

    --overwrite replaces a control that no other student needs.
    """
    spec, models = student.spec.control, run.list_models()
    digits = student.name.removeprefix("student")
    if spec.settings.recipe == FAST and not digits.isdecimal():
        return f"{student.name}-control", overwrite
    number = int(digits) if digits.isdecimal() else 1
    if overwrite and not any(model.matches_spec(spec) for model in models):
        needed = [model.spec.control for model in models if model.spec.distillation]
        for old in (model for model in models if model.name == f"control{number}"):
            if old.spec.role == "control" and not any(map(old.matches_spec, needed)):
                return old.name, True
    return choose_model_name(run, spec, number), False


def format_repeat_name(base_model: ModelDirectory, number: int) -> str:
    """Return the name of the seed repeat `number` of `base_model`, which itself is number 1."""
    return f"{base_model.name}-seed{number}"
