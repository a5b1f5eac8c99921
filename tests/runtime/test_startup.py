"""Starting Keras: environment variables, device detection, captured logs and the GPU extras."""

import configparser
import os

import pytest
import tensorflow as tf
from fake_gpu import mock_gpu
from helpers import (
    PROJECT,
    block_modules,
    build_tiny_network,
    make_class_table,
    make_settings,
    run_python,
)
from packaging.requirements import Requirement
from tensorflow.python.client.device_lib import list_local_devices
from tensorflow.python.eager.context import context

from omni_tf.runtime.backend import get_device, has_cpu_feature, is_onednn_enabled
from omni_tf.runtime.startup import start_keras
from omni_tf.training.objective import build_objective

START_TWICE_SCRIPT = """
from omni_tf.report.console import open_console
from omni_tf.runtime.startup import start_keras

with open_console():
    start_keras()
    start_keras()
"""


@pytest.fixture
def driver_path(tmp_path):
    """Return a PATH on which NVIDIA's driver appears to be installed."""
    (tmp_path / "nvidia-smi").touch(0o755)
    return os.pathsep.join([str(tmp_path), os.environ["PATH"]])


@pytest.mark.parametrize(
    ("backend", "variable"), [("tensorflow", "TF_XLA_FLAGS"), ("jax", "XLA_FLAGS")]
)
def test_an_abort_in_native_code_prints_its_cause(backend, variable, tmp_path):
    other_backend = "tensorflow" if backend == "jax" else "jax"
    environment = {"KERAS_BACKEND": backend, variable: "--typo"}
    environment["PYTHONPATH"] = block_modules(tmp_path / "blocked", other_backend)
    result = run_python("-m", "omni_tf", "evaluate", cwd=tmp_path, **environment)
    assert result.returncode != 0 and f"Unknown flag in {variable}: --typo" in result.stderr


def test_an_exception_prints_its_cause_and_the_captured_log(tmp_path):
    (tmp_path / "keras.py").write_text(
        "import os; os.write(2, b'I0000 a banner\\nE0000 1 a.cc:5] old driver \\xe9\\n')\n"
        "raise RuntimeError('no backend')"
    )
    result = run_python("-m", "omni_tf", "evaluate", cwd=tmp_path)
    assert result.returncode == 2
    expected = "old driver \\xe9\nerror: Keras cannot start: RuntimeError no backend"
    assert result.stderr.startswith(expected)


@pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="This TensorFlow build has no CUDA.")
def test_the_cause_of_a_missing_gpu_is_logged_once(driver_path, tmp_path):
    environment = {"PATH": driver_path, "CUDA_VISIBLE_DEVICES": "99"}
    environment["PYTHONPATH"] = block_modules(tmp_path / "blocked", "jax")
    result = run_python("-c", START_TWICE_SCRIPT, cwd=tmp_path, **environment)
    assert result.stdout.count("No GPU is used") == 1 and "failed call to cuInit" in result.stdout
    assert "oneDNN" not in result.stdout and result.stderr == ""


@pytest.mark.parametrize(
    ("provided", "expected"),
    [
        ({}, {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}),
        ({"TF_FORCE_GPU_ALLOW_GROWTH": "false", "XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, {}),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": ".9"}, {"XLA_PYTHON_CLIENT_PREALLOCATE": None}),
        ({}, {"TF_XLA_FLAGS": None}),  # TensorFlow's compilation cache stays disabled
    ],
)
def test_gpu_memory_grows_on_demand_unless_overridden(provided, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", {"OMNI_TF_CACHE": os.environ["OMNI_TF_CACHE"], **provided})
    start_keras()
    assert {name: os.environ.get(name) for name in provided | expected} == provided | expected


JAX_CACHE_SCRIPT = """
import os, pathlib, jax

jax.jit(lambda x: 2 * x)(21)
entries = list(pathlib.Path(os.environ["JAX_COMPILATION_CACHE_DIR"]).glob("*-cache"))
assert entries
for entry in entries:
    entry.write_bytes(entry.read_bytes()[:100])
jax.clear_caches()
print(jax.jit(lambda x: 2 * x)(21))
"""


def test_jax_recompiles_if_a_cache_entry_is_corrupt(tmp_path):
    environment = {"KERAS_BACKEND": "jax", "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}
    environment["PYTHONPATH"] = block_modules(tmp_path / "blocked", "tensorflow")
    result = run_python("-c", START_TWICE_SCRIPT + JAX_CACHE_SCRIPT, cwd=tmp_path, **environment)
    assert result.stdout.endswith("42\n"), result.stderr
    assert "Error reading persistent compilation cache" in result.stderr


def test_a_hidden_gpu_is_not_used(monkeypatch, request, driver_path, capsys):
    request.addfinalizer(get_device.cache_clear)
    mock_gpu(monkeypatch, 8.6, is_hidden=True)
    monkeypatch.setenv("PATH", driver_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    start_keras()
    assert "tf.config.set_visible_devices hides the GPU" in capsys.readouterr().out
    assert not get_device().is_gpu
    settings = make_settings(precision="float32")
    objective = build_objective(build_tiny_network(3), make_class_table(), settings, None, 0)
    assert not objective.jit_compile


def test_the_private_functions_for_device_detection_exist():
    assert has_cpu_feature("AVX512F") >= has_cpu_feature("AVX512BF16")
    assert is_onednn_enabled() in (True, False)
    assert "CPU" in [device.device_type for device in list_local_devices(context().config)]


@pytest.mark.parametrize(("extra", "library"), [("cuda", "tensorflow"), ("jax-cuda", "jax")])
def test_a_gpu_extra_supports_older_gpus_and_installs_on_other_platforms(extra, library):
    (setup := configparser.ConfigParser()).read(PROJECT / "setup.cfg")
    lines = setup["options.extras_require"][extra].splitlines()
    requirements = [Requirement(line) for line in lines if line]

    def get_requirements(platform):
        environment = {"sys_platform": platform}
        return {r.name: r for r in requirements if not r.marker or r.marker.evaluate(environment)}

    assert get_requirements("linux")[library].extras
    cudnn = get_requirements("linux")["nvidia-cudnn-cu12"].specifier
    assert list(cudnn.filter(["9.10.2.21", "9.11.0.98"])) == ["9.10.2.21"]
    for platform in "win32", "darwin":
        assert not any(r.extras or "nvidia" in r.name for r in get_requirements(platform).values())


WINDOWS_CONSOLE_SCRIPT = """
import io, os, sys, warnings
from omni_tf.runtime.startup import capture_stderr

class Console(io.FileIO):
    inode = os.fstat(2).st_ino
    def write(self, data):
        if os.fstat(2).st_ino != self.inode:
            raise OSError(6, "The handle is invalid")
        return super().write(data)

sys.stderr = io.TextIOWrapper(io.BufferedWriter(Console(2, "w", False)), line_buffering=True)
with capture_stderr() as lines:
    warnings.warn("captured")
assert "captured" in lines[0]
print("restored", file=sys.stderr)
"""


def test_a_python_warning_does_not_detach_a_windows_console(tmp_path):
    result = run_python("-c", WINDOWS_CONSOLE_SCRIPT, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "restored\n")


ONEDNN_SCRIPT = """
import contextlib, os, platform, omni_tf, omni_tf.cli, omni_tf.runtime.startup as startup
from omni_tf.runtime.backend import Device

platform.machine = lambda: "x86_64"
startup.get_device = startup.cache(Device)  # avoids importing TensorFlow
startup.start_keras()
assert "TF_ENABLE_ONEDNN_OPTS" not in os.environ
with contextlib.suppress(SystemExit):
    omni_tf.cli.main(["check", "--data", "missing"])
assert os.environ["TF_ENABLE_ONEDNN_OPTS"] == "1"
"""


def test_only_the_command_line_enables_onednn_for_its_process(tmp_path):
    result = run_python("-c", ONEDNN_SCRIPT, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
