"""The contract that every network satisfies, checked on a small network of each kind."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import PROJECT, block_modules, make_scene, run_python
from keras import layers
from model_helpers import BUILDERS, IMAGES, MASKS, get_cached_network, make_network

from omni_tf.models.catalog import FROM_SCRATCH
from omni_tf.models.optimized.cpu_layers import INFERENCE_LAYERS, TRAINING_LAYERS
from omni_tf.models.optimized.layers import GPU_LAYERS
from omni_tf.models.optimized.rewrites import (
    copy_weights,
    optimize_for_inference,
    optimize_for_training,
)

parametrize_networks = pytest.mark.parametrize("name", BUILDERS)
# Together, these contain every layer type of the networks with an encoder.
REPRESENTATIVE_NAMES = ["deeplabv3plus", "detail"]


@parametrize_networks
def test_any_multiple_of_16_yields_probabilities_of_that_size(name):
    base_model, expected = get_cached_network(name)
    assert base_model.input.shape == (None, None, None, 3)
    assert type(base_model.layers[-1]) is layers.Softmax
    assert base_model.layers[-1].name == "probabilities"
    norms = [layer for layer in base_model.layers if isinstance(layer, layers.BatchNormalization)]
    assert {norm.momentum for norm in norms} == {0.9}

    any_size = tf.function(base_model, [tf.TensorSpec(base_model.input.shape)], autograph=False)
    np.testing.assert_allclose(any_size(IMAGES), expected, atol=1e-5)
    for size in (16, 16), (112, 48):
        probabilities = any_size(make_scene(0, size)[0][None].astype("f")).numpy()
        assert probabilities.shape == (1, *size, 3)
        np.testing.assert_allclose(probabilities.sum(-1), 1, atol=1e-5)
    assert (
        expected.std(axis=(1, 2)).min() > 1e-3
    )  # or the comparisons in other tests would be vacuous


def test_the_cpu_rewrites_equal_the_base_model_on_one_image():
    name = "resnet_unet"
    base_model, image = make_network(name, 0), IMAGES[:1, :32, :32]
    folded = optimize_for_inference(base_model, "float32", INFERENCE_LAYERS)
    optimized = optimize_for_training(base_model, "float32", TRAINING_LAYERS)
    pair = np.concatenate([image, image])  # the base model would take oneDNN's slow path for one
    np.testing.assert_allclose(tf.nn.softmax(folded(image)), base_model(pair)[:1], atol=1e-4)

    @tf.function(autograph=False)  # as in training
    def compute_gradient(network, x, activation):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(activation(network(x, training=True))[..., 0] ** 2)
        return tape.gradient(loss, network.trainable_weights[0].value)

    gradients = (
        compute_gradient(optimized, image, tf.nn.softmax),
        compute_gradient(base_model, pair, tf.identity),
    )
    np.testing.assert_allclose(*gradients, atol=0.01 * np.abs(gradients[1]).max())
    restored = make_network(name, 1)
    copy_weights(optimized, restored)  # both have updated their batch statistics once
    np.testing.assert_allclose(restored(pair), base_model(pair), atol=1e-4)


@parametrize_networks
def test_the_training_rewrite_equals_the_base_model(name):
    base_model = make_network(name, 0)
    optimized = optimize_for_training(base_model, "float32", GPU_LAYERS)
    encoder_paths = [
        {w.path for w in model.weights if "encoder_" in w.path} for model in (base_model, optimized)
    ]
    assert encoder_paths[0] == encoder_paths[1]
    assert bool(encoder_paths[0]) == (name not in FROM_SCRATCH)

    logits = optimized(IMAGES, training=True)
    np.testing.assert_allclose(tf.nn.softmax(logits), base_model(IMAGES, training=True), atol=1e-3)
    restored = make_network(name, 1)
    copy_weights(optimized, restored)  # both have updated their batch statistics once
    np.testing.assert_allclose(restored(IMAGES), base_model(IMAGES), atol=1e-4)


@parametrize_networks
def test_the_folded_rewrite_equals_the_base_model(name):
    base_model, expected = get_cached_network(name)
    folded = optimize_for_inference(base_model, "float32", INFERENCE_LAYERS)
    assert sum(isinstance(layer, layers.BatchNormalization) for layer in folded.layers) <= 1
    np.testing.assert_allclose(tf.nn.softmax(folded(IMAGES)), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, "bfloat16") for name in BUILDERS), *((n, "float16") for n in REPRESENTATIVE_NAMES)],
)
def test_mixed_precision_applies_to_every_kernel_and_stays_close(name, dtype):
    base_model, expected = get_cached_network(name)
    half_model = optimize_for_inference(base_model, f"mixed_{dtype}", INFERENCE_LAYERS)
    with_kernels = [layer for layer in half_model._flatten_layers() if hasattr(layer, "kernel")]
    assert {layer.compute_dtype for layer in with_kernels} == {dtype}
    logits = half_model(IMAGES)
    assert logits.dtype == tf.float32
    assert 0 < np.abs(tf.nn.softmax(logits) - expected).mean() < 0.01


@pytest.mark.parametrize("name", REPRESENTATIVE_NAMES)  # test_models covers the U-Net
@pytest.mark.slow
def test_a_compiled_step_on_one_image_updates_every_weight_and_learns(name):
    network = optimize_for_training(get_cached_network(name)[0], "mixed_bfloat16", GPU_LAYERS)
    before = [weight.numpy() for weight in network.weights]
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    network.compile(keras.optimizers.SGD(0.2), loss, jit_compile=True)
    losses = [network.train_on_batch(IMAGES[:1], MASKS[:1]) for _ in range(8)]
    assert losses[-1] < 0.9 * losses[0]
    unchanged = [
        weight.path
        for weight, old in zip(network.weights, before, strict=True)
        if np.array_equal(weight.numpy(), old)
    ]
    # Softmax cancels the keys' bias, and batch normalization the pooled branch of one image.
    assert [path for path in unchanged if "key/bias" not in path and "pool" not in path] == []


class StridedProjection(keras.Layer):
    """A custom layer that convolves without a Conv2D layer."""

    def build(self, input_shape):
        self.kernel = self.add_weight((1, 1, input_shape[-1], 8))

    def call(self, inputs):
        return keras.ops.conv(inputs, self.kernel, strides=2)


@pytest.mark.parametrize(
    ("build_layer", "shape"),
    [
        (lambda: layers.Conv2D(8, 1, strides=2), (4, 32, 32, 4)),
        (lambda: layers.Conv2D(8, 1, strides=(2, 1), padding="same"), (1, 32, 32, 3)),
        (lambda: layers.Conv2D(8, 1, strides=3), (2, 31, 32, 7)),
        (lambda: layers.Conv2DTranspose(4, 1, strides=2), (4, 16, 16, 8)),
        (lambda: layers.Conv3D(8, 1, strides=2), (2, 4, 16, 16, 4)),
        (lambda: layers.Conv3DTranspose(4, 1, strides=2), (2, 2, 8, 8, 8)),
        (StridedProjection, (4, 32, 32, 4)),
    ],
)
def test_strided_pointwise_convolutions_on_few_channels_have_correct_gradients(build_layer, shape):
    """The sum of the outputs is linear in kernel and inputs, so operand . gradient equals it."""
    inputs = keras.Input(shape[1:])
    base_model = keras.Model(inputs, build_layer()(inputs))
    network = optimize_for_training(base_model, "float32", TRAINING_LAYERS)
    rng = np.random.default_rng(0)
    operands = [tf.constant(rng.normal(size=shape), "float32"), network.weights[0].value]
    upstream = rng.normal(size=(shape[0], *network.output.shape[1:])).astype("f")

    @tf.function(autograph=False)
    def compute_gradients():
        with tf.GradientTape() as tape:
            tape.watch(operands[0])
            total = tf.reduce_sum(network(operands[0], training=True) * upstream)
        return total, tape.gradient(total, operands)

    total, gradients = compute_gradients()
    for operand, gradient in zip(operands, gradients, strict=True):
        assert np.sum(operand * gradient) == pytest.approx(total.numpy(), abs=0.01)


LOAD_SCRIPT = """
import sys, keras, numpy as np
images = np.load("images.npy")
for name in set(sys.argv[1:]) - {"dinov2", "detail"}:
    np.save(name, keras.saving.load_model(f"{name}.keras")(images))
assert "omni_tf" not in sys.modules
import omni_tf.models.catalog
for name in "dinov2", "detail":
    np.save(name, keras.saving.load_model(f"{name}.keras")(images))
"""

JAX_SCRIPT = """
import sys, keras, numpy as np
import omni_tf.models.catalog
from omni_tf.runtime.backend import compile_layer
from omni_tf.models.optimized.layers import GPU_LAYERS
from omni_tf.models.optimized.rewrites import optimize_for_inference, optimize_for_training
images, masks = np.load("images.npy"), np.load("masks.npy")
for name in sys.argv[1:]:
    base_model = keras.saving.load_model(f"{name}.keras")
    half = optimize_for_inference(base_model, "mixed_float16", ())
    network = optimize_for_training(base_model, "float32", GPU_LAYERS)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    network.compile(keras.optimizers.SGD(0.1), loss, jit_compile=True)
    np.savez(
        name,
        full=compile_layer(base_model)(images),
        half=keras.ops.softmax(compile_layer(half)(images)),
        losses=[network.train_on_batch(images, masks) for _ in range(4)],
    )
"""


@pytest.fixture(scope="module")
def saved_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved")
    np.save(directory / "images", IMAGES)
    np.save(directory / "masks", MASKS)
    for name in BUILDERS:
        get_cached_network(name)[0].save(directory / f"{name}.keras")
    return directory


def test_saved_networks_load_in_a_fresh_process_and_only_dinov2_needs_this_package(saved_directory):
    result = run_python("-c", LOAD_SCRIPT, *BUILDERS, cwd=saved_directory, PYTHONPATH=str(PROJECT))
    assert result.returncode == 0, result.stderr
    for name in BUILDERS:
        actual = np.load(saved_directory / f"{name}.npy")
        np.testing.assert_allclose(actual, get_cached_network(name)[1], atol=1e-4)


@pytest.mark.slow
def test_jax_without_tensorflow_has_the_same_results_and_learns(saved_directory, tmp_path):
    path = block_modules(tmp_path / "blocked", "tensorflow")
    environment = {"KERAS_BACKEND": "jax", "PYTHONPATH": path}
    names = ["unet", *REPRESENTATIVE_NAMES]
    result = run_python("-c", JAX_SCRIPT, *names, cwd=saved_directory, **environment)
    assert result.returncode == 0, result.stderr
    for name in names:
        with np.load(saved_directory / f"{name}.npz") as results:
            np.testing.assert_allclose(results["full"], get_cached_network(name)[1], atol=1e-4)
            assert np.abs(results["half"] - get_cached_network(name)[1]).mean() < 0.01
            assert results["losses"][-1] < results["losses"][0]
