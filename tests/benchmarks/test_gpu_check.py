"""`make gpu-check`, at its tiny scale on the CPU."""

import os
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import numpy as np
import pytest
from helpers import PROJECT, block_modules, run_python
from safetensors.numpy import load_file, save_file

BENCHMARKS = PROJECT / "benchmarks"


@pytest.fixture(autouse=True)
def benchmarks_on_path(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)


def test_packed_weights_are_small_and_close(tmp_path):
    kit, rng = import_module("gpu_kit"), np.random.default_rng(0)
    tensors = {"kernel": rng.normal(size=(256, 384)).astype("f"), "bias": rng.random(384, "f")}
    tensors["kernel"][0, 0], tensors["kernel"][1] = 1000, 0
    save_file(tensors, tmp_path / "exact")
    kit.pack_weights(tmp_path / "exact", tmp_path / "packed.npz")
    kit.unpack_weights(tmp_path / "packed.npz", tmp_path / "rounded")
    assert (tmp_path / "packed.npz").stat().st_size < 0.3 * (tmp_path / "exact").stat().st_size
    rounded = load_file(tmp_path / "rounded")
    assert rounded.keys() == tensors.keys() and (rounded["bias"] == tensors["bias"]).all()
    np.testing.assert_allclose(rounded["kernel"][:, 32:], tensors["kernel"][:, 32:], atol=0.02)


def test_the_backported_map_keeps_order_and_reads_only_its_buffer_ahead():
    map_buffered = runpy.run_path(BENCHMARKS / "python312/sitecustomize.py")["map_buffered"]
    inputs = iter(range(10))
    with ThreadPoolExecutor(2) as executor:
        results = map_buffered(executor, str, inputs, buffersize=3)
        assert next(results) == "0" and next(inputs) == 4
        assert "".join(results) == "12356789"
        assert list(map_buffered(executor, pow, [2, 3], [2, 2], timeout=60)) == [4, 9]


def test_a_stage_that_hangs_is_killed_with_its_children_and_the_next_one_runs(tmp_path):
    runner = import_module("gpu_check").StageRunner(tmp_path / "log")
    runner.run("first", ["sh", "-c", "sleep 9999; true"], 0.2)
    assert runner.run("second", [sys.executable, "-c", "print(7)"], 300) == ["7"]
    assert runner.unfinished == ["first"] and "first timed out" in runner.file.read_text()


@pytest.mark.slow
def test_the_check_reports_timings_without_tensorflow(tmp_path):
    result = run_python(
        *(BENCHMARKS / "gpu_check.py", "--kit=.", "--out=out", "--scale=tiny", "--parts=thesis"),
        cwd=tmp_path,
        PYTHONPATH=os.pathsep.join(
            [block_modules(tmp_path / "blocked", "tensorflow"), str(PROJECT)]
        ),
        XLA_FLAGS="--xla_backend_optimization_level=0",
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout == (tmp_path / "out/gpu-check.log").read_text("utf-8")
    assert all("±" in row for row in result.stdout.splitlines()[-2:])
