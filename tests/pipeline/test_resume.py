"""Interrupted commands end in the same state as uninterrupted ones."""

import errno
import os
import random
import shutil
import signal
import time

import keras
import numpy as np
import pytest
from helpers import (
    FAST_OPTIONS,
    TINY_CLI,
    build_fake_network,
    load_weights,
    read_files,
    start_python,
    wait_for_process,
    write_dataset,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import omni_tf
from omni_tf.cli import main
from omni_tf.runtime.backend import Device
from omni_tf.runtime.cancellation import Cancelled
from omni_tf.runtime.messages import UserError
from omni_tf.storage import RunDirectory
from omni_tf.tasks.segmentation.store import UNPACKED_DIRECTORY, MaskStore
from omni_tf.training.callbacks import StepMonitor
from omni_tf.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("tiny_network")

KILL_COUNT = int(os.environ.get("KILLS", 2))
LONG_OPTIONS = FAST_OPTIONS | {"steps": 110, "ema": 0.9}


def load_last_state(run, name="teacher"):
    (file,) = (run / name / "checkpoints").iterdir()
    return {key: value for key, value in np.load(file).items() if key != "facts"}


@pytest.fixture(scope="module")
def reference_state(tmp_path_factory):
    """The final state of an uninterrupted teacher: network, average, optimizer and RNG."""
    root = tmp_path_factory.mktemp("whole")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("omni_tf.training.networks.build_network", build_fake_network)
        omni_tf.train(run=root / "run", data=write_dataset(root / "data"), **LONG_OPTIONS)
    return load_last_state(root / "run")


def schedule_signal(monkeypatch, step, signal_number):
    """Raise the signal when `step` steps are complete, synchronously with the training loop."""
    fit_steps, begin_batch = Trainer._fit_steps, StepMonitor.on_train_batch_begin
    step_ranges = []

    def record_steps(self, steps, *args):
        step_ranges.append(steps)
        return fit_steps(self, steps, *args)

    def raise_signal_at_step(self, batch, logs=None):
        if step_ranges[-1][batch] == step:
            signal.raise_signal(signal_number)
        begin_batch(self, batch, logs)

    monkeypatch.setattr(Trainer, "_fit_steps", record_steps)
    monkeypatch.setattr(StepMonitor, "on_train_batch_begin", raise_signal_at_step)


def test_a_run_that_is_killed_at_random_times_ends_as_an_uninterrupted_one(tmp_path):
    data = write_dataset(tmp_path / "data", train=6, val=2, unlabeled=100)
    program = ["-m", "omni_tf"] if KILL_COUNT > 2 else [TINY_CLI]  # KILLS uses the real U-Net
    steps = 100 * min(KILL_COUNT - 1, 2)
    cli_args = ["run", "--data", data, "--width=4", f"--steps={steps}", "--ema=0.9", "--views=2"]

    def start_run(name):
        return start_python(*program, *cli_args, "--run", name, cwd=tmp_path)

    process = start_run("whole")
    lines = [(time.monotonic(), line[:24]) for line in process.stdout if "|" not in line]
    assert wait_for_process(process).returncode == 0
    timestamps = {text: timestamp for timestamp, text in reversed(lines)}  # of the first print
    first, last = (
        next(t for t, text in lines if text.startswith(s)) for s in ("teacher:", "control1  best")
    )
    rng = random.Random(KILL_COUNT)
    for target in sorted(rng.uniform(first - 1, last) for _ in range(KILL_COUNT)):
        # A restart skips finished work, so only its output shows its progress.
        anchor_time = max(t for t in timestamps.values() if t <= target)
        process = start_run("killed")
        for line in process.stdout:
            if anchor_time <= timestamps.get(line[:24], 0):
                time.sleep(target - anchor_time)
                break
        process.kill()
        assert wait_for_process(process).returncode == -signal.SIGKILL
    assert wait_for_process(start_run("killed")).returncode == 0

    for name in "teacher", "student1", "control1":
        np.testing.assert_equal(
            *(load_last_state(tmp_path / run, name) for run in ("whole", "killed"))
        )
        np.testing.assert_equal(
            *(load_weights(tmp_path / run, name) for run in ("whole", "killed"))
        )
    labels = [read_files(tmp_path / run / "student1/pseudo_labels") for run in ("whole", "killed")]
    assert labels[0] == labels[1] and len(labels[0]) == 2 * 100


def test_both_signals_save_the_current_step(reference_state, data, tmp_path, monkeypatch, capsys):
    cli_args = [f"--{key.replace('_', '-')}={value}" for key, value in LONG_OPTIONS.items()]
    command = ["train", "--run", str(tmp_path / "run"), "--data", str(data), *cli_args]
    for step, signal_number in (17, signal.SIGINT), (73, signal.SIGTERM):
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
            schedule_signal(patch, step, signal_number)
            main(command)
        assert stop.value.code == 128 + signal_number
        assert f"Saved the state after step {step}." in capsys.readouterr().out
    main(command)
    assert "resuming after step 73" in capsys.readouterr().out
    np.testing.assert_equal(load_last_state(tmp_path / "run"), reference_state)
    history = RunDirectory(tmp_path / "run").list_models()[0].read_history()
    assert [row["step"] for row in history] == [50, 100, 110]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_devices_of_other_precisions_resume_the_same_model(data, tmp_path, monkeypatch, capsys):
    def train_at_precision(precision):
        monkeypatch.setattr(Device, "precision", precision)
        omni_tf.train(run=tmp_path / "run", data=data, **FAST_OPTIONS)

    for step, precision in (5, "float32"), (10, "mixed_float16"), (15, "mixed_float16"):
        with monkeypatch.context() as patch, pytest.raises(Cancelled):
            schedule_signal(patch, step, signal.SIGINT)
            train_at_precision(precision)
        newest = max((tmp_path / "run/teacher/checkpoints").iterdir())
        assert (newest.name, "scale0" in np.load(newest)) == (f"step-{step:09}.npz", step > 5)
    assert np.load(newest)["scale2"] == 10  # the steps since the loss scale changed
    train_at_precision("mixed_bfloat16")
    assert "resuming after step 15" in capsys.readouterr().out
    assert [(m.name, m.precision) for m in RunDirectory(tmp_path / "run").list_models()] == [
        ("teacher", "mixed_bfloat16")
    ]


def test_a_full_disk_and_then_a_damaged_checkpoint_lose_no_previous_work(
    reference_state, data, tmp_path, monkeypatch, capsys
):
    run, savez = tmp_path / "run", np.savez

    def save_until_disk_full(file, **arrays):
        if arrays["facts"].startswith("[110"):
            file.write_bytes(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        savez(file, **arrays)

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"disk is full.*intact"):
        patch.setattr(np, "savez", save_until_disk_full)
        omni_tf.train(run=run, data=data, **LONG_OPTIONS)
    _, newest = sorted((run / "teacher/checkpoints").iterdir())
    content = newest.read_bytes()
    newest.write_bytes(content[:200] + bytes(len(content) - 400) + content[-200:])
    omni_tf.train(run=run, **LONG_OPTIONS, tensorboard=True)
    output = capsys.readouterr().out
    assert f"{newest} is damaged" in output and "resuming after step 50" in output
    np.testing.assert_equal(load_last_state(run), reference_state)

    events = EventAccumulator(str(run / "teacher/tensorboard")).Reload().Tensors("val_miou")
    assert [event.step for event in events] == [50, 100, 110]


@pytest.mark.usefixtures("fake_trainer")
def test_labeling_continues_from_the_last_complete_group(tmp_path, monkeypatch, capsys):
    data, run = write_dataset(tmp_path / "data", train=4, val=1, unlabeled=150), tmp_path / "run"
    omni_tf.train(run=run, data=data, **FAST_OPTIONS)
    options = {"run": run, "steps": 1, "views": 2, "keep": 50}
    other = shutil.copytree(run, tmp_path / "other")
    omni_tf.distill(name="whole", **options | {"run": other})
    write, written = MaskStore.write_label, []

    def write_and_interrupt(self, label):
        write(self, label)
        written.append(label.sample.name)
        if len(written) == 80:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(MaskStore, "write_label", write_and_interrupt)
    with pytest.raises(KeyboardInterrupt, match="pseudo-labels so far are saved"):
        omni_tf.distill(name="broken", **options)
    before = len(written)
    omni_tf.distill(name="broken", **options)
    assert "resuming after 64 labeled images" in capsys.readouterr().out
    assert len(written) - before == 150 - 64
    assert read_files(other / "whole/pseudo_labels") == read_files(run / "broken/pseudo_labels")
    assert (other / "whole/selection.json").read_text() == (
        run / "broken/selection.json"
    ).read_text()


@pytest.mark.parametrize("length", [0, -40])
@pytest.mark.usefixtures("fake_trainer")
def test_a_label_that_is_truncated_is_regenerated(copied_run, length):
    student = copied_run / "student1"  # in the copy, its symlink is a directory
    expected = read_files(student / "pseudo_labels")
    file = student / "pseudo_labels" / next(iter(expected))
    file.write_bytes(file.read_bytes()[:length])
    (student / "model.keras").unlink()
    omni_tf.distill(run=copied_run, views=2)
    assert read_files(student / "pseudo_labels") == expected


def test_running_out_of_memory_includes_a_hint(data, tmp_path, monkeypatch):
    def build_oversized_network(*_):
        """Return a network whose activations take petabytes."""
        images = keras.Input((None, None, 3), name="images")
        x = keras.layers.ZeroPadding2D(2**22, name="huge")(keras.layers.Conv2D(3, 1)(images))
        x = keras.layers.Cropping2D(2**22, name="back")(keras.layers.ReLU()(x))
        return keras.Model(images, keras.layers.Softmax()(x))

    monkeypatch.setattr("omni_tf.training.networks.build_network", build_oversized_network)
    with pytest.raises(UserError, match=r"out of memory. Try --batch-size 2, or --size 16x32"):
        omni_tf.train(run=tmp_path / "run", data=data, **FAST_OPTIONS)


@pytest.mark.usefixtures("fake_trainer", "untraced")
def test_an_interrupted_overwrite_keeps_its_new_teacher_and_its_labels(
    copied_run, monkeypatch, capsys
):
    options = FAST_OPTIONS | {"run": copied_run, "steps": 2, "views": 2, "overwrite": True}
    # Unlike the fake, the real trainer reads the labels.
    monkeypatch.setattr("omni_tf.pipeline.model_training.Trainer", Trainer)
    with (
        monkeypatch.context() as patch,
        pytest.raises(UserError, match="distill with --size 16x32"),
    ):
        patch.setattr(MaskStore, "_read_training_labels", lambda *_: np.empty(2**60, np.uint8))
        omni_tf.run(**options)
    monkeypatch.setattr(MaskStore, "write_label", None)
    monkeypatch.setattr("omni_tf.tasks.segmentation.store.MEMMAP_THRESHOLD_PIXELS", 0)
    (labels,) = copied_run.glob(".replacement/student1/pseudo_labels")
    for name in read_files(labels):  # unpacked for another size, so it must be deleted
        (labels / UNPACKED_DIRECTORY / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(labels / UNPACKED_DIRECTORY / name.with_suffix(".npy"), np.zeros(1))
    omni_tf.run(**options)
    output = capsys.readouterr().out
    assert "teacher   is already trained" in output and "stored labels of 6 images" in output
    assert [m.spec.settings.steps for m in RunDirectory(copied_run).list_models()] == [2] * 3
    assert not list(copied_run.glob(".replacement*"))
