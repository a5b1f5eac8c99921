"""`run` on a fake GPU: XLA, half precision and the GPU layers, all executed on the CPU."""

import json
import os

import numpy as np
import pytest
from helpers import PROJECT, block_modules, load_weights, run_python, write_dataset

from omni_tf.runtime.files import read_json
from omni_tf.storage import RunDirectory

GPU_RUN_SCRIPT = """
import json, sys, pytest, omni_tf
from omni_tf.runtime.startup import start_keras

start_keras(is_training=True)
import fake_gpu, helpers
from omni_tf.config import recipes
from omni_tf.config.resolution.schedule import StepTiming
from omni_tf.training.objective import Objective

capability, weights, options = float(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3])
patch, original_fit, trainings = pytest.MonkeyPatch(), Objective.fit, []
fake_gpu.mock_gpu(patch, capability)
helpers.use_tiny_encoder(patch, weights)
patch.setattr("omni_tf.report.figures._encode_png", lambda figure: b"")
# The benchmark would compile each training step a second time.
patch.setattr("omni_tf.pipeline.scheduling.measure_step_timing", lambda *_: StepTiming(1, 1, 1))
for recipe in recipes.HEAD_RECIPES.values():  # --steps would disable fine-tuning
    object.__setattr__(recipe, "teacher_steps", lambda *_: 5)

def record_fit(objective, *args, **kwargs):
    layer_types = sorted({type(layer).__name__ for layer in objective.network.layers})
    trainings.append([objective.jit_compile, type(objective.optimizer).__name__, layer_types])
    return original_fit(objective, *args, **kwargs)

Objective.fit = record_fit
omni_tf.run(run="run", size="32x48", batch_size=4, control=False, folds=0, **options)
print(json.dumps(trainings))
"""
FINE_TUNING_RECIPES = ["frozen", "frozen", "fine-tuning"]
THESIS_OPTIONS = {"recipe": "thesis", "width": 2, "steps": 2, "views": 2}


@pytest.mark.parametrize(
    ("backend", "capability", "options", "expected_recipes"),
    [
        ("tensorflow", 8.6, {}, FINE_TUNING_RECIPES),
        ("tensorflow", 7.5, THESIS_OPTIONS, ["thesis"] * 2),
        ("jax", 9.0, {}, FINE_TUNING_RECIPES),
    ],
    ids=["bfloat16", "float16", "jax"],
)
@pytest.mark.slow
def test_run_takes_the_gpu_branches(
    backend, capability, options, expected_recipes, tiny_weights, tmp_path
):
    data = write_dataset(tmp_path / "data", train=4, val=2, unlabeled=3)
    blocked = block_modules(tmp_path / "blocked", "tensorflow" if backend == "jax" else "jax")
    result = run_python(
        *("-c", GPU_RUN_SCRIPT, capability, tiny_weights),
        json.dumps(options | {"data": str(data)}),
        cwd=tmp_path,
        KERAS_BACKEND=backend,
        XLA_FLAGS="--xla_backend_optimization_level=0",  # compiles much faster
        PYTHONPATH=os.pathsep.join([blocked, str(PROJECT), str(PROJECT / "tests")]),
    )
    assert result.returncode == 0, result.stderr
    models, is_float16 = RunDirectory(tmp_path / "run").list_finished_models(), capability < 8
    assert [model.spec.settings.recipe for model in models] == expected_recipes
    for model in models:
        assert model.precision == ("mixed_float16" if is_float16 else "mixed_bfloat16")
        assert np.isfinite(load_weights(tmp_path / "run", model.name)).all()
    trainings = json.loads(result.stdout.splitlines()[-1])
    assert len(trainings) >= len(models)
    expected_layers = {"PhaseConvTranspose", "ReshapeMaxPool"} if options else {"MatrixUpSampling"}
    for uses_xla, optimizer, layer_types in trainings:
        assert uses_xla and (optimizer == "LossScale") == is_float16
        assert {"OnePassBatchNorm", *expected_layers} <= set(layer_types)
    assert read_json(tmp_path / "run/metrics.json")["models"].keys() == {m.name for m in models}
