"""Optimized copies of a network for training and inference. Both omit its final softmax."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import layers

from omni_tf.models.optimized.layers import GPU_LAYERS, OnePassBatchNorm
from omni_tf.runtime.backend import get_backend_name
from omni_tf.runtime.distributed import split_replica_seeds

# A layer is replaced by the first of its subclasses here whose `REQUIRES` match its config.
LayerReplacements = Sequence[type[keras.Layer]]


def get_training_layers(on_gpu: bool) -> LayerReplacements:
    if on_gpu:
        return GPU_LAYERS
    if get_backend_name() != "tensorflow":
        return ()
    from omni_tf.models.optimized import cpu_layers

    return cpu_layers.TRAINING_LAYERS


def get_inference_layers(on_gpu: bool) -> LayerReplacements:
    if on_gpu or get_backend_name() != "tensorflow":
        return ()
    from omni_tf.models.optimized import cpu_layers

    return cpu_layers.INFERENCE_LAYERS


def optimize_for_training(
    base_model: keras.Model, precision: str, layer_replacements: LayerReplacements
) -> keras.Model:
    """Return a copy with `layer_replacements`, without biases that batch normalization cancels."""
    norms = _find_foldable_norms(base_model)

    def rewrite_layer(layer: keras.Layer, config: dict[str, Any]) -> keras.Layer:
        if layer.name in norms:
            config["use_bias"] = False
        return _build_replacement(layer, config, layer_replacements)

    optimized = _clone_model(base_model, precision, rewrite_layer)
    copy_weights(base_model, optimized)
    split_replica_seeds(optimized)
    for conv, norm in norms.items():
        if base_model.get_layer(conv).use_bias:
            bias = base_model.get_layer(conv).bias.numpy()
            optimized.get_layer(norm.name).moving_mean.assign_sub(bias)
    return optimized


def optimize_for_inference(
    base_model: keras.Model, precision: str, layer_replacements: LayerReplacements
) -> keras.Model:
    """Return a copy with each batch normalization folded into the preceding convolution."""
    norms = _find_foldable_norms(base_model)
    folded_norm_names = {norm.name for norm in norms.values()}

    def rewrite_layer(layer: keras.Layer, config: dict[str, Any]) -> keras.Layer:
        if layer.name in folded_norm_names or isinstance(layer, layers.Dropout):
            return layers.Identity(name=layer.name, dtype=precision)
        if layer.name in norms:
            config["use_bias"] = True
        return _build_replacement(layer, config, layer_replacements)

    folded = _clone_model(base_model, precision, rewrite_layer)
    copy_weights(base_model, folded)
    for conv, norm in norms.items():
        kernel, bias = folded.get_layer(conv).get_weights()
        gamma, beta, mean, variance = norm.get_weights()
        scale = gamma / np.sqrt(variance + norm.epsilon)
        folded.get_layer(conv).set_weights([kernel * scale, (bias - mean) * scale + beta])
    return folded


def copy_weights(
    source: keras.Model, target: keras.Model, snapshot: Sequence[np.ndarray] | None = None
) -> None:
    """Copy weights between two forms of a network. A bias that `source` omits becomes zero.

    `snapshot`, an earlier result of `source.get_weights()`, replaces the current values.
    """
    # Through NumPy: JAX would share the buffer, and a training step frees its buffers.
    arrays = dict(zip(map(id, source.weights), snapshot or source.get_weights(), strict=True))
    sources = {layer.name: layer for layer in source.layers}
    for layer in (layer for layer in target.layers if layer.weights):
        variables = _index_weights(sources[layer.name])
        for key, weight in _index_weights(layer).items():
            is_omitted = weight.name == "bias" and key not in variables
            weight.assign(np.zeros(weight.shape) if is_omitted else arrays[id(variables[key])])


def _index_weights(layer: keras.Layer) -> dict[tuple[str, int], keras.Variable]:
    """Return the weights by name and occurrence, since several sublayers may have a `kernel`."""
    name_counts: Counter[str] = Counter()
    weights = {}
    for weight in layer.weights:
        name = re.sub(r"^variable_\d+$", "variable", weight.name)  # unnamed, numbered per process
        name_counts[name] += 1
        weights[name, name_counts[name]] = weight
    return weights


def _build_replacement(
    layer: keras.Layer, config: dict[str, Any], layer_replacements: LayerReplacements
) -> keras.Layer:
    candidates = (
        layer_class
        for layer_class in layer_replacements
        if issubclass(layer_class, type(layer)) and _supports_config(layer_class, config)
    )
    return next(candidates, type(layer)).from_config(config)


def _supports_config(layer_class: type[keras.Layer], config: dict[str, Any]) -> bool:
    requirements = getattr(layer_class, "REQUIRES", {})
    return all(config.get(key) == value for key, value in requirements.items())


def _clone_model(
    base_model: keras.Model,
    precision: str,
    rewrite_layer: Callable[[keras.Layer, dict[str, Any]], keras.Layer],
) -> keras.Model:
    def clone_layer(layer: keras.Layer) -> keras.Layer:
        if not isinstance(layer, keras.Layer):  # an operation of keras.ops in a user-defined model
            return type(layer).from_config(layer.get_config())
        if layer is base_model.layers[-1] and isinstance(layer, layers.Softmax | layers.Identity):
            return layers.Identity(name=layer.name, dtype="float32")
        # A layer with sublayers passes its policy on to them as it builds them.
        config = layer.get_config() | {"dtype": precision}
        if isinstance(layer, layers.LayerNormalization | layers.Softmax):
            config["dtype"] = "float32"  # their inputs may be too large for half precision
        if "kernel_initializer" in config:
            config["kernel_initializer"] = "zeros"  # the weights are about to be copied in
        return rewrite_layer(layer, config)

    inputs = keras.tree.map_structure(lambda x: keras.Input(x.shape[1:]), base_model.input)
    return keras.models.clone_model(base_model, inputs, clone_function=clone_layer, recursive=True)


def _find_foldable_norms(base_model: keras.Model) -> dict[str, layers.BatchNormalization]:
    """Map each linear convolution's name to the batch normalization that is its only consumer."""
    consumer_counts = Counter(
        id(tensor) for layer in base_model.layers for tensor in keras.tree.flatten(layer.input)
    )
    convs = {
        id(layer.output): layer
        for layer in base_model.layers
        if type(layer) is layers.Conv2D
        and layer.activation is keras.activations.linear
        and consumer_counts[id(layer.output)] == 1
    }
    return {
        convs[id(layer.input)].name: layer
        for layer in base_model.layers
        if isinstance(layer, layers.BatchNormalization)
        and id(layer.input) in convs
        and _supports_config(OnePassBatchNorm, layer.get_config())
    }
