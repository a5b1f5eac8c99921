"""The scripts and the command line: exit codes, output, and each backend in isolation."""

import os

import pytest
from helpers import PROJECT, block_modules, make_scene, run_python, save_image

from omni_tf.cli import main
from omni_tf.runtime.files import read_json

LOAD_SCRIPT = """
import keras, numpy
model = keras.saving.load_model("runs/default/student1/model.keras")
print(tuple(model(numpy.zeros((1, 16, 64, 3), "u1")).shape), model.compute_dtype)
"""


def assert_loads_with_keras_alone(directory, backend, other_backend):
    blocked = block_modules(directory / "keras-only", "omni_tf", other_backend)
    result = run_python("-c", LOAD_SCRIPT, cwd=directory, KERAS_BACKEND=backend, PYTHONPATH=blocked)
    assert result.stdout == "(1, 16, 64, 3) float32\n", result.stderr


def test_the_three_scripts_run_without_jax_and_write_nothing_to_stderr(data, tmp_path):
    blocked = block_modules(tmp_path / "blocked", "jax")
    for script, *flags in (
        ("train.py", "--data", data, "--width=4", "--steps=60", "--learning-rate=0.02", "--ema=0"),
        ("distill.py", "--steps", 2, "--views", 2, "--keep", 3),
        ("evaluate.py", "--tta", "--views", 2, "--models", "teacher"),
    ):
        result = run_python(PROJECT / script, *flags, cwd=tmp_path, PYTHONPATH=blocked)
        assert (result.returncode, result.stderr) == (0, "")
        assert ", tensorflow\n" in result.stdout
    scores = read_json(tmp_path / "runs/default/metrics.json")["models"]["teacher"]
    assert min(scores["miou"], scores["tta"]["miou"]) > 0.7
    assert_loads_with_keras_alone(tmp_path, "tensorflow", "jax")


# JAX is slow to compile the U-Net, which the model contract test covers.
JAX_SCRIPT = """
from omni_tf.runtime.startup import start_keras

start_keras(is_training=True)
import helpers
from omni_tf.cli import main
from omni_tf.report import figures
from omni_tf.training import networks

networks.build_network = helpers.build_fake_network
figures._encode_png = lambda figure: b""
for line in (
    "train --data data --width 4 --steps 30 --learning-rate 0.05 --optimizer sgd",
    "distill --pseudo-labels both --pseudo-loss symmetric --strong --weighting --drop 0.2 "
    "--temperature 0.5 --mix cut --mix-labeled cow --views 2 --keep 3",
    "evaluate --tta --models student1",
):
    main(line.split())
"""


@pytest.mark.usefixtures("data")
@pytest.mark.slow
def test_a_student_with_every_mechanism_trains_on_jax_without_tensorflow(tmp_path):
    paths = [block_modules(tmp_path / "blocked", "tensorflow"), str(PROJECT / "tests")]
    environment = {"KERAS_BACKEND": "jax", "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "compiled")}
    environment["PYTHONPATH"] = os.pathsep.join(paths)
    result = run_python("-c", JAX_SCRIPT, cwd=tmp_path, **environment)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count(", jax\n") == 3
    assert any((tmp_path / "compiled").iterdir())
    scores = read_json(tmp_path / "runs/default/metrics.json")["models"]["student1"]
    assert min(scores["miou"], scores["tta"]["miou"]) > 0.7
    assert_loads_with_keras_alone(tmp_path, "jax", "tensorflow")


@pytest.mark.parametrize(
    "args", [[PROJECT / "train.py"], ["-m", "omni_tf", "distill"], ["-m", "omni_tf"]]
)
def test_help_needs_none_of_the_slow_imports(tmp_path, args):
    blocked = block_modules(
        tmp_path / "blocked", "keras", "tensorflow", "jax", "numpy", "matplotlib"
    )
    result = run_python(*args, "--help", cwd=tmp_path, PYTHONPATH=blocked)
    assert result.returncode == 0
    assert "Train a teacher" in result.stdout or "--teachers" in result.stdout


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("train --alhpa 0.3", "--alhpa"),
        ("train --steps many", "--steps"),
        ("train --steps 0", "--steps"),
        ("train --alpha nan", "--alpha"),
        ("train --alpha 0 --beta 0", "--alpha"),
        ("train --steps 5 --epochs 5", "--epochs"),
        ("train --size 512", "256x512"),
        ("train --jitter 1.2 1", "lower bound first"),
        ("train --name ../up", "--name"),
        ("train --data missing", "missing is not a directory"),
        ("train --data empty", "It contains no files"),
        ("train --data data", "2.png has the label 7"),
        ("distill", "no run in runs/default"),
        ("distill --keep all --select random", "contradicts"),
        ("distill --keep 0", "--keep"),
        ("distill --select epistemic", "two or more --teachers"),
        ("evaluate --run empty", "no run in empty"),
        ("evaluate --views 4", "without --tta"),
        ("evaluate --ensemble teacher", "two or more"),
    ],
)
def test_a_usage_error_exits_2_with_its_cause(data, tmp_path, monkeypatch, capsys, line, expected):
    (tmp_path / "empty").mkdir()
    save_image(data / "train/masks/2.png", make_scene(2)[1] * 7 % 14)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as raised:
        main(line.split())
    assert raised.value.code == 2
    assert expected in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()
