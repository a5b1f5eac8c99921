"""Several devices, several hosts, Beam and streaming give the results of a single process."""

import re
import shutil
import socket
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest
from helpers import (
    FAST_OPTIONS,
    TINY_CLI,
    block_modules,
    build_fake_network,
    load_weights,
    read_files,
    run_python,
    start_python,
    wait_for_process,
    write_dataset,
)

import omni_tf
from omni_tf.cli import main
from omni_tf.runtime.backend import compile_layer
from omni_tf.runtime.files import get_cache_root
from omni_tf.storage import RunDirectory

# SGD, since Adam amplifies the rounding errors of zero gradients to full-size updates.
FLAGS = ["--width=4", "--batch-size=8", "--learning-rate=0.05", "--optimizer=sgd", "--ema=0.5"]
FLAGS += ["--unlabeled-share=0.5", "--mix=cow", "--weighting", "--views=1", "--no-control"]
FLAGS += ["--precision=float32", "--student-steps=6"]


def build_arguments(data, run, steps=6):
    return ["run", f"--data={data}", f"--run={run}", f"--steps={steps}", *FLAGS]


def assert_same_models(actual_run, expected_run):
    models = (RunDirectory(run).list_models() for run in (actual_run, expected_run))
    for actual, expected in zip(*models, strict=True):
        weights = load_weights(actual_run, actual.name), load_weights(expected_run, actual.name)
        np.testing.assert_allclose(*weights, atol=2e-4)
        history = actual.read_history()
        # After resuming between validations, the loss is the mean over fewer steps.
        ignored_keys = {"step_ms", "loss"} if len(history) > 1 else {"step_ms"}
        for row, expected_row in zip(history, expected.read_history(), strict=True):
            for key in row.keys() - ignored_keys:
                assert row[key] == pytest.approx(expected_row[key], abs=2e-3), key


@pytest.mark.distributed
def test_tensorflow_replicas_give_the_weights_of_one_device(data, tmp_path, monkeypatch):
    """This implies that each replica augments its images with different random values."""
    environment = {"DEVICES": "2", "DROPOUT": "0"}
    environment["PYTHONPATH"] = block_modules(tmp_path / "blocked", "jax")
    result = run_python(TINY_CLI, *build_arguments(data, "two"), cwd=tmp_path, **environment)
    assert result.returncode == 0, result.stderr
    assert "2 x CPU" in result.stdout and "Training on" not in result.stdout

    def build_without_dropout(*args):
        network = build_fake_network(*args)
        network.get_layer("dropout").rate = 0.0
        return network

    monkeypatch.setattr("omni_tf.training.networks.build_network", build_without_dropout)
    main(build_arguments(data, tmp_path / "one"))
    assert_same_models(tmp_path / "two", tmp_path / "one")


@pytest.mark.distributed
@pytest.mark.slow
def test_two_jax_hosts_of_two_devices_give_the_weights_of_one_and_resume(data, tmp_path):
    environment = {"KERAS_BACKEND": "jax", "XLA_FLAGS": "--xla_backend_optimization_level=0"}
    environment["PYTHONPATH"] = block_modules(tmp_path / "blocked", "tensorflow")

    def start_hosts(*flags):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        cluster = environment | {
            "JAX_NUM_CPU_DEVICES": "2",
            "KERAS_DISTRIBUTION_JOB_ADDRESSES": address,
            "KERAS_DISTRIBUTION_NUM_PROCESSES": "2",
        }
        command = TINY_CLI, *build_arguments(data, "two", 100), *flags
        return [
            start_python(*command, cwd=tmp_path, KERAS_DISTRIBUTION_PROCESS_ID=index, **cluster)
            for index in "01"
        ]

    chief, worker = map(wait_for_process, start_hosts("--labeled=99"))
    assert chief.returncode == worker.returncode == 2, chief.stderr + worker.stderr

    chief, worker = start_hosts()
    has_checkpoint = any(line.startswith("teacher: step 50/") for line in chief.stdout)
    for process in worker, chief:  # the chief would otherwise wait for the heartbeat timeout
        process.kill()
    chief, worker = map(wait_for_process, (chief, worker))
    assert has_checkpoint, chief.stderr + worker.stderr

    chief, worker = map(wait_for_process, start_hosts())
    assert chief.returncode == worker.returncode == 0, chief.stderr + worker.stderr
    assert "4 x CPU" in chief.stdout and "teacher: resuming after step" in chief.stdout
    assert "wrote" not in worker.stdout

    result = run_python(TINY_CLI, *build_arguments(data, "one", 100), cwd=tmp_path, **environment)
    assert result.returncode == 0, result.stderr
    assert_same_models(tmp_path / "two", tmp_path / "one")


@pytest.mark.usefixtures("fake_trainer")
@pytest.mark.distributed
@pytest.mark.slow
def test_beam_gives_the_same_labels_and_selection_after_a_worker_is_killed(tmp_path, monkeypatch):
    # Beam's workers compile the model, so the reference has to as well.
    monkeypatch.setattr("omni_tf.inference.predictor.compile_layer", compile_layer)
    data = write_dataset(tmp_path / "data", train=4, val=1, unlabeled=300)
    local, beam = tmp_path / "local", tmp_path / "beam"
    omni_tf.train(run=local, data=data, **FAST_OPTIONS)
    shutil.copytree(local, beam)
    omni_tf.distill(run=local, steps=1, views=2, keep=100)

    options = "--runner=FnApiRunner --direct_running_mode=multi_processing --direct_num_workers=2"
    flags = "--run", beam, "--steps=1", "--views=2", "--keep=100", f"--beam={options}"
    blocked = block_modules(tmp_path / "blocked", "jax")
    process = start_python(TINY_CLI, "distill", *flags, cwd=tmp_path, PYTHONPATH=blocked)
    while len(list(beam.glob("student1/pseudo_labels/*/[!.]*"))) < 70:
        assert process.poll() is None, wait_for_process(process).stderr
        time.sleep(0.02)
    # Kill both workers, since the loss of an idle one would go unnoticed.
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "apache_beam.runners.worker.sdk_worker_main" in child.cmdline():
                child.kill()
    result = wait_for_process(process)
    assert result.returncode == 0, result.stderr
    assert "A Beam worker died" in result.stdout
    actual, expected = beam / "student1", local / "student1"
    assert read_files(actual / "pseudo_labels") == read_files(expected / "pseudo_labels")
    assert (actual / "selection.json").read_text() == (expected / "selection.json").read_text()


@pytest.mark.usefixtures("tiny_network")
def test_images_beyond_the_cache_limit_are_streamed_and_selected_ones_are_cached_first(
    tmp_path, monkeypatch, capsys
):
    data, image_bytes = write_dataset(tmp_path / "data", train=4, val=1, unlabeled=40), 32 * 48 * 3
    labeled_count = 5
    omni_tf.train(run=tmp_path / "teacher", data=data, **FAST_OPTIONS | {"steps": 2})

    def distill_with_limit(max_images):
        run = shutil.copytree(tmp_path / "teacher", tmp_path / f"run-{max_images}")
        monkeypatch.setenv("OMNI_TF_CACHE", str(tmp_path / f"cache-{max_images}"))
        monkeypatch.setenv("OMNI_TF_CACHE_GB", str((max_images + 0.5) * image_bytes / 1e9))
        omni_tf.distill(run=run, views=2, keep=10, steps=8)
        entries = get_cache_root().glob("images-*/*/*")
        cached_count = sum(path.stat().st_size > image_bytes for path in entries)
        return cached_count - labeled_count, load_weights(run, "student1").tolist()

    cached_counts, weights = zip(*map(distill_with_limit, (40, 20, 3)), strict=True)
    assert cached_counts == (40, 10, 3)
    assert weights[0] == weights[1] == weights[2]
    assert re.search(r"\b7 images .*OMNI_TF_CACHE_GB", capsys.readouterr().out)
