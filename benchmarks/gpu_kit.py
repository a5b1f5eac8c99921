"""Packs what `make gpu-check` needs on an offline machine into one small directory.

    make gpu-kit CAMVID=camvid [FLAGS="--python-version 3.14"]

The kit holds CamVid, DINOv2-small quantized to int8, and the wheels that an image with JAX and the
standard scientific packages lacks.
"""

import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import tyro
from safetensors.numpy import load_file, save_file

from omni_tf.config.settings import BACKBONES
from omni_tf.models.encoders.weights import find_weights

WHEELS = "keras namex optree tyro docstring-parser typeguard typing-extensions platformdirs"
PLATFORMS = "manylinux_2_28_x86_64", "manylinux_2_27_x86_64", "manylinux2014_x86_64"
WEIGHTS_NAME, SCALES_SUFFIX = "dinov2-small.npz", ".scales"
BLOCK_SIZE = 32  # values per quantization scale; small, to limit the effect of an outlier


def pack_weights(source: Path, packed: Path) -> None:
    """Quantize the matrices to int8. The other tensors are small, and are stored unchanged."""
    arrays = load_file(source)
    for name, tensor in list(arrays.items()):
        if tensor.ndim == 2 and tensor.shape[1] % BLOCK_SIZE == 0:
            blocks = tensor.reshape(len(tensor), -1, BLOCK_SIZE)
            scales = np.maximum(np.abs(blocks).max(-1, keepdims=True), 1e-12) / 127
            arrays |= {name: np.rint(blocks / scales).astype(np.int8), name + SCALES_SUFFIX: scales}
    np.savez_compressed(packed, **arrays)


def unpack_weights(packed: Path, target: Path) -> None:
    with np.load(packed) as stored:
        arrays = dict(stored)
    for name in [name for name in arrays if name + SCALES_SUFFIX in arrays]:
        blocks = arrays[name] * arrays.pop(name + SCALES_SUFFIX)
        arrays[name] = blocks.reshape(len(blocks), -1)
    save_file(arrays, target)


def main(camvid: Path, kit: Path, python_version: str = "3.12") -> None:
    if not (camvid / "classes.txt").exists():
        sys.exit(f"{camvid} has no classes.txt. Pass CamVid's directory: make gpu-kit CAMVID=DIR")
    shutil.copytree(camvid, kit / "camvid", copy_function=shutil.copyfile, dirs_exist_ok=True)
    pack_weights(find_weights(BACKBONES["small"], None), kit / WEIGHTS_NAME)
    for wheel in kit.glob("wheels/*.whl"):  # pip rejects two versions of one package
        wheel.unlink()
    download = [sys.executable, "-m", "pip", "download", "--quiet", f"--dest={kit / 'wheels'}"]
    download += ["--no-deps", "--only-binary=:all:", f"--python-version={python_version}"]
    download += [f"--platform={platform}" for platform in PLATFORMS]
    subprocess.run([*download, *(f"{n}=={version(n)}" for n in WHEELS.split())], check=True)
    size = sum(file.stat().st_size for file in kit.rglob("*") if file.is_file())
    print(f"{kit} holds {size / 2**20:.1f} MiB")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
