from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import make_class_table, make_scene, make_settings
from hypothesis import given
from hypothesis import strategies as st
from keras import layers
from model_helpers import get_cached_network, make_network, randomize_weights

from omni_tf.models.encoders.transformer import _Linear
from omni_tf.models.optimized.cpu_layers import (
    INFERENCE_LAYERS,
    DuplicatedInputConv,
    FusedBatchNorm,
    InferenceConv,
    TrainingConv,
    TrainingConvTranspose,
    convolve_by_taps,
)
from omni_tf.models.optimized.layers import (
    GPU_LAYERS,
    MatrixUpSampling,
    OnePassBatchNorm,
    PhaseConvTranspose,
    ReshapeMaxPool,
)
from omni_tf.models.optimized.rewrites import (
    copy_weights,
    get_training_layers,
    optimize_for_inference,
    optimize_for_training,
)
from omni_tf.models.optimized.winograd import convolve_winograd
from omni_tf.models.unet import build_unet
from omni_tf.tasks.segmentation.codec import MaskCodec
from omni_tf.training.objective import Objective
from omni_tf.training.optimizers import build_optimizer

IMAGES = np.random.default_rng(0).uniform(0, 255, (4, 32, 48, 3)).astype("f")


def test_the_thesis_network_has_the_published_parameter_count():
    assert sum(np.prod(weight.shape) for weight in build_unet(20).trainable_weights) == 34_526_396


def compute_value_and_gradients(layer, inputs, head=lambda outputs: outputs):
    inputs = tf.Variable(inputs)
    with tf.GradientTape() as tape:
        outputs = head(tf.cast(layer(inputs, training=True), "float32"))
        total = tf.reduce_sum(outputs * np.random.default_rng(1).normal(size=outputs.shape))
    weights = {"/".join(w.path.split("/")[-2:]): w for w in layer.trainable_weights}
    return outputs, tape.gradient(total, {"inputs": inputs} | weights)


@pytest.mark.parametrize("shape", [(2, 4, 6, 8), (1, 2, 10, 5)])
@pytest.mark.parametrize(
    ("reference_type", "optimized_type", "arguments"),
    [
        (layers.BatchNormalization, OnePassBatchNorm, ()),
        (layers.BatchNormalization, FusedBatchNorm, ()),
        (layers.Conv2DTranspose, PhaseConvTranspose, (4, 3, 2, "same")),
        (layers.Conv2DTranspose, TrainingConvTranspose, (4, 3, 2, "same")),
        (layers.Conv2D, DuplicatedInputConv, (4, 3, 1, "same", None, 1, 1, "relu")),
        (layers.MaxPooling2D, ReshapeMaxPool, ()),
        (layers.UpSampling2D, MatrixUpSampling, ((4, 2), None, "bilinear")),
    ],
)
def test_an_optimized_layer_equals_the_keras_layer(
    reference_type, optimized_type, arguments, shape
):
    inputs = np.random.default_rng(0).normal(1, 2, shape).astype("f")
    reference = reference_type(*arguments, name="layer")
    optimized = optimized_type(*arguments, name="layer")
    reference.build(shape)
    optimized.build(shape)
    optimized.set_weights(randomize_weights(reference).get_weights())
    expected, actual = (
        keras.tree.flatten(
            [compute_value_and_gradients(layer, inputs), layer(inputs), layer.get_weights()]
        )
        for layer in (reference, optimized)
    )
    for first, second in zip(expected, actual, strict=True):
        np.testing.assert_allclose(second, first, atol=2e-5, rtol=1e-5)


@given(st.integers(1, 3), st.integers(1, 14), st.integers(1, 14), st.integers(1, 7))
def test_the_optimized_convolutions_equal_the_definition(count, height, width, rate):
    rng = np.random.default_rng(0)
    images, kernel, upstream = (
        tf.constant(rng.normal(size=shape), "float32")
        for shape in [(count, height, width, 3), (3, 3, 3, 2), (count, height, width, 2)]
    )

    def convolve_reference(images, kernel, rate):
        padded = tf.pad(images, [(0, 0), (rate, rate), (rate, rate), (0, 0)])
        return sum(
            padded[:, y * rate :, x * rate :][:, :height, :width] @ kernel[y, x]
            for y, x in np.ndindex(3, 3)
        )

    def run_convolution(convolve):
        with tf.GradientTape() as tape:
            tape.watch([images, kernel])
            outputs = convolve(images, kernel, rate)
        return outputs, *tape.gradient(outputs, [images, kernel], upstream)

    expected = run_convolution(convolve_reference)
    with mock.patch("omni_tf.models.optimized.winograd.LARGE_IMAGE_ELEMENTS", 0):
        per_image = run_convolution(convolve_winograd)
    for tensors in run_convolution(convolve_winograd), per_image, run_convolution(convolve_by_taps):
        for actual, reference in zip(tensors, expected, strict=True):
            np.testing.assert_allclose(actual, reference, atol=3e-5 * np.abs(reference).max())


@pytest.mark.parametrize("layer_type", [TrainingConv, InferenceConv])
@pytest.mark.parametrize(("side", "rate", "operation"), [(24, 1, "GatherV2"), (8, 6, "AddN")])
def test_wide_and_dilated_layers_use_the_optimized_convolutions(layer_type, side, rate, operation):
    inputs = np.random.default_rng(0).normal(size=(2, side, side, 128)).astype("f")
    reference = layers.Conv2D(128, 3, padding="same", dilation_rate=rate)
    optimized = layer_type(128, 3, padding="same", dilation_rate=rate)
    expected = reference(inputs)
    optimized.build(inputs.shape)
    optimized.set_weights(reference.get_weights())
    traced = tf.function(optimized, autograph=False).get_concrete_function(inputs)
    operations = {op.type for op in traced.graph.get_operations()}
    assert operation in operations and "Conv2D" not in operations
    np.testing.assert_allclose(traced(inputs), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("reference_type", "optimized_type", "arguments"),
    [
        (layers.BatchNormalization, FusedBatchNorm, {}),
        (layers.Conv2D, TrainingConv, {"filters": 128, "kernel_size": 3, "padding": "same"}),
        (
            layers.Conv2D,
            TrainingConv,
            {"filters": 8, "kernel_size": 3, "padding": "same", "dilation_rate": 2},
        ),
    ],
)
def test_the_cpu_layers_are_accurate_in_bfloat16(reference_type, optimized_type, arguments):
    inputs = np.random.default_rng(0).normal(1, 2, (2, 12, 12, 128)).astype("f")
    reference = reference_type(**arguments, name="layer")
    optimized = optimized_type(**arguments, name="layer", dtype="mixed_bfloat16")
    reference.build(inputs.shape)
    optimized.build(inputs.shape)
    optimized.set_weights(randomize_weights(reference).get_weights())
    expected, actual = (
        keras.tree.flatten([compute_value_and_gradients(layer, inputs), layer.get_weights()])
        for layer in (reference, optimized)
    )
    for first, second in zip(expected, actual, strict=True):
        assert np.linalg.norm(second - first) < 0.02 * np.linalg.norm(first)


@pytest.mark.parametrize(
    ("layer_type", "arguments"),
    [(DuplicatedInputConv, (4, 1)), (TrainingConvTranspose, (4, 1)), (_Linear, (4,))],
)
def test_a_bias_gradient_sums_every_pixel_in_bfloat16(layer_type, arguments):
    layer = layer_type(*arguments, dtype="mixed_bfloat16")
    with tf.GradientTape() as tape:
        outputs = layer(tf.ones((2, 128, 128, 4)))
    np.testing.assert_array_equal(tape.gradient(outputs, layer.bias), 2 * 128 * 128)


@pytest.mark.parametrize("name", ["adam", "sgd"])
def test_the_optimizers_equal_those_of_keras(name):
    custom = build_optimizer(make_settings(optimizer=name, learning_rate=0.1, weight_decay=0.5))
    builtin = getattr(keras.optimizers, "SGD" if name == "sgd" else "Adam")
    builtin = builtin.from_config(custom.get_config() | {"weight_decay": 0.5})
    builtin.exclude_from_weight_decay(var_names=["bias"])
    rng, results = np.random.default_rng(0), []
    initial, *gradients = rng.normal(size=(6, 2, 5)).astype("f")
    for optimizer in custom, builtin:
        variables = [
            keras.Variable(initial[0], name="kernel"),
            keras.Variable(initial[1], name="bias"),
        ]
        for pair in gradients:
            optimizer.apply(list(map(tf.constant, pair)), variables)
        results.append([variable.numpy() for variable in variables])
    np.testing.assert_allclose(*results, atol=1e-5)
    assert np.abs(results[0] - initial).min() > 1e-3


def build_sequential(*stack):
    x = images = keras.Input((None, None, 3), name="images")
    for layer in (layers.Rescaling(1 / 255), *stack):
        x = layer(x)
    return randomize_weights(keras.Model(images, layers.Softmax()(x)))


def add_second_consumer(x):
    x = layers.Conv2D(3, 1)(x)
    return layers.Add()([x, layers.BatchNormalization()(x)])


@pytest.mark.parametrize(
    "stack",
    [
        lambda: [layers.MaxPooling2D(3, 2)],
        lambda: [layers.Conv2DTranspose(3, 4, 2, "same")],
        lambda: [layers.UpSampling2D(interpolation="nearest")],
        lambda: [layers.Conv2D(3, 1), layers.BatchNormalization(scale=False)],
        lambda: [layers.Conv2D(3, 1), layers.BatchNormalization(trainable=False)],
        lambda: [layers.Conv2D(3, 1, use_bias=False), layers.BatchNormalization()],
        lambda: [layers.Conv2D(3, 1, activation="relu"), layers.BatchNormalization()],
        lambda: [add_second_consumer],
        lambda: [layers.Softmax(), layers.Conv2D(3, 1)],
    ],
)
def test_rewrites_keep_the_results_of_unusual_layers(stack):
    base_model = build_sequential(*stack())
    folded = optimize_for_inference(base_model, "float32", INFERENCE_LAYERS)
    optimized = optimize_for_training(base_model, "float32", GPU_LAYERS)
    np.testing.assert_allclose(tf.nn.softmax(folded(IMAGES)), base_model(IMAGES), atol=1e-5)
    for training in True, False:
        actual = tf.nn.softmax(optimized(IMAGES, training=training))
        np.testing.assert_allclose(actual, base_model(IMAGES, training=training), atol=1e-4)


@pytest.fixture
def base_model():
    return make_network("unet", 0)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_the_training_rewrite_equals_the_base_model(base_model, on_gpu):
    optimized = optimize_for_training(base_model, "float32", get_training_layers(on_gpu))
    assert any(isinstance(layer, PhaseConvTranspose) for layer in optimized.layers) == on_gpu
    expected, expected_gradients = compute_value_and_gradients(base_model, IMAGES)
    actual, gradients = compute_value_and_gradients(optimized, IMAGES, tf.nn.softmax)
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    max_gradient = max(np.abs(gradient).max() for gradient in expected_gradients.values())
    for name, gradient in expected_gradients.items():  # an omitted bias has gradient 0
        np.testing.assert_allclose(gradients.get(name, 0), gradient, atol=1e-3 * max_gradient)
    assert len(expected_gradients) - len(gradients) == 19

    # Both have now updated their batch statistics once.
    expected = base_model(IMAGES)
    np.testing.assert_allclose(tf.nn.softmax(optimized(IMAGES)), expected, atol=1e-4)
    restored = randomize_weights(build_unet(3, width=2))
    copy_weights(optimized, restored)
    np.testing.assert_allclose(restored(IMAGES), expected, atol=1e-4)


def test_every_batch_normalization_of_the_unet_is_folded():
    folded = optimize_for_inference(get_cached_network("unet")[0], "float32", INFERENCE_LAYERS)
    assert not any(isinstance(layer, layers.BatchNormalization) for layer in folded.layers)


@pytest.mark.parametrize(
    "precision", [pytest.param("mixed_bfloat16", marks=pytest.mark.slow), "mixed_float16"]
)
def test_the_gpu_step_compiles_with_xla_and_learns(precision, monkeypatch):
    # One level has every layer type, and compiles several times faster.
    monkeypatch.setattr("omni_tf.models.unet.LEVEL_COUNT", 1)
    base_model = make_network("unet", 0)
    settings = make_settings(precision=precision, learning_rate=0.03, steps=15)
    network = optimize_for_training(base_model, precision, GPU_LAYERS)
    assert network.get_layer("down0a_conv").compute_dtype == precision.removeprefix("mixed_")
    objective = Objective(network, MaskCodec(make_class_table(3), settings))
    objective.compile(build_optimizer(settings), jit_compile=True)
    image, mask = make_scene(0)
    batch = {"images": image, "labels": mask, "jitter": np.full(4, 1.1, "f")}
    batch |= {"rows": np.arange(32, dtype="f"), "columns": np.arange(48, dtype="f")}
    batch = {"labeled": {key: np.stack([value] * 2) for key, value in batch.items()}}
    losses = [objective.train_on_batch(batch, return_dict=True)["loss"] for _ in range(12)]
    assert losses[-1] < 0.9 * losses[0]
