"""Compare the pretrained encoders with timm's and transformers'. From the project root:

    python -m venv /tmp/reference
    /tmp/reference/bin/pip install -r tests/reference/requirements.txt
    KERAS_BACKEND=jax PYTHONPATH=. /tmp/reference/bin/python tests/reference/check_encoders.py

Name backbones to check only those. With --random, both sides get the reference's random
weights and nothing is downloaded.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
import timm
import torch
import transformers
from safetensors.torch import save_file

from omni_tf.config.settings import BACKBONES
from omni_tf.models.catalog import build_network, load_pretrained
from omni_tf.models.encoders.catalog import build_encoder

TOLERANCE = 1e-3  # of a feature map's largest value, since float32 rounding grows with it
SIZES = [(80, 208), (624, 48)]  # the second has more rows than DINOv2's 37 pretrained ones
VIT_SHAPES = {"small": (384, 6), "base": (768, 12)}
VIT_FEATURE_BLOCKS = (2, 5, 8, 11)


def build_resnet_reference(backbone, repo, random):
    name = repo.removeprefix("timm/")
    network = timm.create_model(name, pretrained=not random, output_stride=16, zero_init_last=False)
    if random:  # unless the statistics fit the weights, features grow with every block
        for module in network.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
                module.bias.normal_(0, 0.1)
                module.weight.uniform_(0.1, 0.5)
        network.train()(standardize_images(make_images(SIZES[0])))

    def extract_features(x):
        return network.forward_intermediates(x, indices=4, intermediates_only=True)

    return network.eval(), extract_features


def build_vit_reference(backbone, repo, random):
    if random:
        width, heads = VIT_SHAPES[backbone]
        network = transformers.Dinov2Model(
            transformers.Dinov2Config(hidden_size=width, num_attention_heads=heads, image_size=518)
        )
    else:
        network = transformers.Dinov2Model.from_pretrained(repo)

    def extract_features(x):
        grid = [side // 16 for side in x.shape[2:]]
        x = torch.nn.functional.interpolate(x, [14 * side for side in grid], mode="bilinear")
        states = network(x, output_hidden_states=True).hidden_states
        tokens = [network.layernorm(states[block + 1])[:, 1:] for block in VIT_FEATURE_BLOCKS]
        return [tensor.transpose(1, 2).unflatten(2, grid) for tensor in tokens]

    return network.eval(), extract_features


def make_images(size):
    """Return two images of random color patches with noise."""
    rng = np.random.default_rng(0)
    patches = rng.uniform(30, 225, (2, size[0] // 8, size[1] // 8, 3)).repeat(8, 1).repeat(8, 2)
    return (patches + rng.uniform(-30, 30, patches.shape)).astype("f")


def standardize_images(images):
    mean, std = map(torch.tensor, (timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD))
    return ((torch.tensor(images) / 255 - mean) / std).permute(0, 3, 1, 2)


def compute_max_differences(model, backbone, random):
    """Return the maximum relative and absolute error, and the reference's rounding error."""
    torch.manual_seed(0)
    build_reference = build_vit_reference if model == "dinov2" else build_resnet_reference
    reference, extract_features = build_reference(backbone, BACKBONES[backbone].repo, random)
    network = build_network(model, backbone, width=0, classes=2)
    with tempfile.TemporaryDirectory() as directory:
        if random and model == "dinov2":
            reference.save_pretrained(directory)
        elif random:
            save_file(reference.state_dict(), Path(directory) / "model.safetensors")
        load_pretrained(network, backbone, Path(directory) if random else None)
    feature_layers = build_encoder(backbone).feature_layers[-4:]  # without a ResNet's stem
    encoder = keras.Model(network.input, [network.get_layer(n).output for n in feature_layers])
    differences = []
    for images in map(make_images, SIZES):
        reference.float()
        float32_maps = extract_features(standardize_images(images))
        reference.double()
        float64_maps = extract_features(standardize_images(images).double())
        actual_maps = encoder.predict_on_batch(images)
        for actual, *expected in zip(actual_maps, float32_maps, float64_maps, strict=True):
            expected32, expected64 = (tensor.permute(0, 2, 3, 1).numpy() for tensor in expected)
            difference = np.abs(actual - expected32).max()
            relative = difference / np.abs(expected32).max()
            differences.append([relative, difference, np.abs(expected32 - expected64).max()])
    return np.max(differences, axis=0)


def main():
    models = {name: "deeplabv3plus" if "resnet" in name else "dinov2" for name in BACKBONES}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("backbones", nargs="*", default=list(models), help=", ".join(models))
    parser.add_argument("--random", action="store_true")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    passed = []
    for backbone in arguments.backbones:
        relative, difference, rounding = compute_max_differences(
            models[backbone], backbone, arguments.random
        )
        passed.append(relative <= TOLERANCE)
        verdict = "ok" if passed[-1] else "FAILED"
        print(
            f"{backbone}: {verdict}, {relative:.1e} relative, {difference:.1e} absolute "
            f"(PyTorch's rounding error: {rounding:.1e})"
        )
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
