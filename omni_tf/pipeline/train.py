"""The `train` command: a teacher from the labeled images."""

from dataclasses import replace
from pathlib import Path

from omni_tf.config import TrainOptions
from omni_tf.config.resolution.pipeline import resolve_train_config
from omni_tf.pipeline.core import run_pipeline
from omni_tf.pipeline.custom_components import prepare_custom_components
from omni_tf.pipeline.preparation import PreparedData, read_split
from omni_tf.storage import ModelDirectory, RunDirectory
from omni_tf.storage.replacement import open_training_run
from omni_tf.storage.request_resolution import build_training_request


def train(options: TrainOptions) -> Path:
    """Return the path of the teacher's model.keras."""
    run, request = RunDirectory(options.run), build_training_request(options)
    geometry, split = read_split(options, request)
    # A frozen encoder's student takes a subset of the pool, so the rest is only counted.
    max_unlabeled = 1 if options.frozen else None
    data = PreparedData.load(request, request.require_trainable(split), max_unlabeled)
    data.log_summary()
    config = resolve_train_config(options, geometry, data.context)
    prepare_custom_components(options.own_model, config, data.classes, run)
    # With --name, --overwrite refers to that one model.
    may_replace = options.overwrite and not options.name
    with open_training_run(run, data.record, "replace" if may_replace else "raise") as training:
        target = training.target
        # As the only cross-validated model, the teacher would displace any student.
        if target.lacks_fold_scores and any(model.spec.student for model in target.list_models()):
            config = replace(config, cross_validates=False)
        (teacher,) = run_pipeline(data.without_unlabeled(), config, target)
    return ModelDirectory(teacher.name, run.path / teacher.name).file
