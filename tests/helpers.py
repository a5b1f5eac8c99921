"""Small generated data sets and networks."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
from keras import layers
from PIL import Image
from safetensors.numpy import save_file

from omni_tf.config import TrainOptions
from omni_tf.config.resolution.network import TrainingContext
from omni_tf.config.resolution.settings import build_teacher_settings
from omni_tf.config.resolution.sizes import build_teacher_geometry
from omni_tf.config.settings import BACKBONES, PRETRAINED_PREFIX
from omni_tf.datasets.classes import ClassTable, Label
from omni_tf.datasets.decoding.images import Resolution
from omni_tf.datasets.name_lookup import parse_labeled
from omni_tf.datasets.readers.catalog import open_dataset
from omni_tf.datasets.split import split_dataset
from omni_tf.models.catalog import build_network, load_network
from omni_tf.models.encoders.dinov2 import VisionTransformer
from omni_tf.models.encoders.weights import KERNEL_AXES
from omni_tf.models.heads import build_transformer_network, extract_encoder
from omni_tf.runtime.backend import Device
from omni_tf.storage import RunDirectory

PROJECT = Path(__file__).parents[1]
TINY_CLI = PROJECT / "tests" / "tiny_cli.py"
FAST_OPTIONS = {"width": 4, "steps": 30, "batch_size": 4, "learning_rate": 0.05, "ema": 0}
TINY_ENCODER = BACKBONES["small"]._replace(shape={"width": 8, "heads": 2, "depth": 4})
CLASSES = ["ground", "plant", "stone"]
UNSAFE_NAMES = ["<b>x</b>", "=1+1", "{{ 7 * 7 }} $a^$"]
COLORS = np.array([(150, 90, 40), (30, 190, 60), (90, 100, 220)])


def make_scene(seed, size=(32, 48)):
    """An image, and a mask of patches whose classes follow from its colors."""
    rng = np.random.default_rng(seed)
    patches = Image.fromarray(rng.permutation(np.arange(24) % 3).reshape(4, 6).astype(np.uint8))
    mask = np.array(patches.resize(size[::-1], Image.Resampling.NEAREST))
    image = COLORS[mask] + rng.normal(0, 8, (*size, 3))
    return np.clip(image, 0, 255).astype(np.uint8), mask


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def write_dataset(root, size=(32, 48), first_seed=0, **counts):
    """Files are named by their seed. The split `top` lies directly in `root`."""
    seed = first_seed
    for split, count in (counts or {"train": 6, "val": 2, "test": 3, "unlabeled": 5}).items():
        directory = root if split == "top" else root / split
        for _ in range(count):
            image, mask = make_scene(seed, size)
            if split == "unlabeled":
                save_image(directory / f"{seed}.png", image)
            else:
                save_image(directory / "images" / f"{seed}.png", image)
                save_image(directory / "masks" / f"{seed}.png", mask)
            seed += 1
    (root / "classes.txt").write_text("\n".join(CLASSES))
    return root


def load_split(root, labeled=None, size=(32, 48)):
    dataset = open_dataset(root)
    return split_dataset(dataset, Resolution(size), parse_labeled(labeled, dataset))


def get_stems(samples):
    return [Path(sample.name).stem for sample in samples]


def make_settings(recipe="default", task="segmentation", **overrides):
    options = TrainOptions(recipe=recipe, width=4, batch_size=4, steps=10, size="32x48")
    geometry = build_teacher_geometry(options, task, [(32, 48)])
    return replace(
        build_teacher_settings(options, geometry, TrainingContext(task, 6, Device())), **overrides
    )


def make_class_table(count=3):
    return ClassTable([Label(f"class {n}", n) for n in range(count)], "the test")


def load_weights(run, name="teacher"):
    (model,) = RunDirectory(run).list_finished_models([name])
    return np.concatenate([weight.ravel() for weight in load_network(model.file).get_weights()])


def load_encoder_weights(run, name):
    network = load_network(RunDirectory(run).get_best_model(name).file)
    return np.concatenate([weight.ravel() for weight in extract_encoder(network).get_weights()])


def build_tiny_network(classes, width=4):
    images = keras.Input((None, None, 3), name="images")
    x = layers.Rescaling(1 / 255, name="rescale")(images)
    x = layers.Conv2D(width, 3, padding="same", name="conv")(x)
    x = layers.BatchNormalization(momentum=0.5, name="norm")(x)
    x = layers.Conv2D(classes, 1, name="head")(layers.Dropout(0.1, name="dropout")(x))
    return keras.Model(images, layers.Softmax(name="probabilities")(x))


def apply_tiny_head(images, features, patch_size, classes, filters):
    """Return probabilities from the tiny network's layers, and logits of the tokens."""
    x = layers.Conv2D(4, 3, padding="same", name="conv")(images)
    x = layers.Conv2D(classes, 1, name="head")(layers.BatchNormalization(-1, 0.5, name="norm")(x))
    token_logits = layers.Conv2D(classes, 1, name="token_logits")(features)
    x = layers.Add(name="logits")([x, layers.UpSampling2D(patch_size, name="up")(token_logits)])
    return layers.Softmax(name="probabilities")(x)


def build_fake_network(model, backbone, width, classes, head=None):
    if head:
        return build_network(model, backbone, width, classes, head)
    return build_tiny_network(classes, width or 4)


def write_tiny_encoder(directory, seed=0, backbone=TINY_ENCODER):
    """Write random weights for `backbone`, with transformers' names and layout."""
    encoder, rng = VisionTransformer(**backbone.shape), np.random.default_rng(seed)
    tensors = {}
    for weight in build_transformer_network(2, encoder).weights:
        if PRETRAINED_PREFIX in weight.path:
            values = rng.normal(0, 0.05, weight.shape).astype("f")
            if weight.name == "kernel":
                values = values.transpose(np.argsort(KERNEL_AXES[values.ndim]))
            name = encoder.to_tensor_name(weight.path.partition(PRETRAINED_PREFIX)[2])
            tensors[name] = np.ascontiguousarray(values + weight.name.startswith("gamma"))
    directory.mkdir(exist_ok=True)
    save_file(tensors, directory / "model.safetensors")
    return directory


def use_tiny_encoder(patch, directory, backbone=TINY_ENCODER):
    patch.setitem(BACKBONES, "small", backbone)
    patch.setattr(
        "omni_tf.models.encoders.weights._fetch_from_hub",
        lambda *_: Path(directory, "model.safetensors"),
    )


def start_python(*args, cwd, **environment):
    """A fresh process that has none of the settings that this one made for TensorFlow."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("TF_CPP", "TF_ENABLE"))}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, *map(str, args)]
    return subprocess.Popen(command, cwd=cwd, env=inherited | environment, **pipes)


def wait_for_process(process):
    try:
        output = process.communicate(timeout=300)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, *output)


def run_python(*args, cwd, **environment):
    return wait_for_process(start_python(*args, cwd=cwd, **environment))


def read_files(directory):
    return {
        p.relative_to(directory): p.read_bytes() for p in directory.rglob("[!.]*") if p.is_file()
    }


def block_modules(directory, *modules):
    """A PYTHONPATH on which these modules cannot be imported."""
    directory.mkdir()
    for module in modules:
        (directory / f"{module}.py").write_text(f"raise ModuleNotFoundError('No module {module}')")
    return str(directory)
