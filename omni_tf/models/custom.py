"""Wrapping a user-defined Keras model in the inputs and outputs of the built-in networks."""

from typing import Any

import keras
import numpy as np
from keras import layers, ops

from omni_tf.config.resolution.network import iter_config_entries, serialize_model
from omni_tf.config.settings import SIZE_MULTIPLE
from omni_tf.models.blocks import register_layer
from omni_tf.runtime.backend import Tensor
from omni_tf.runtime.messages import UserError

SIZE_MULTIPLES = (SIZE_MULTIPLE, 2 * SIZE_MULTIPLE, 4 * SIZE_MULTIPLE)


@register_layer
class PadToMultiple(keras.Layer):
    """Zero-pads the bottom and right, for networks that downsample by more than 16."""

    def __init__(self, multiple: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.multiple = multiple

    def call(self, images: Tensor) -> Tensor:
        pad_height, pad_width = (-side % self.multiple for side in ops.shape(images)[1:3])
        return ops.pad(images, [(0, 0), (0, pad_height), (0, pad_width), (0, 0)])

    def compute_output_shape(self, shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return shape[0], None, None, shape[3]

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"multiple": self.multiple}


@register_layer
class MapsToLogits(keras.Layer):
    """Crops the padding of PadToMultiple, and converts the outputs to one logit per class."""

    def __init__(self, are_probabilities: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"dtype": "float32"})
        self.are_probabilities = are_probabilities

    def call(self, outputs: Tensor, images: Tensor) -> Tensor:
        outputs = outputs[:, : ops.shape(images)[1], : ops.shape(images)[2]]
        if outputs.shape[-1] == 1:
            background = 1 - outputs if self.are_probabilities else 0 * outputs
            outputs = ops.concatenate([background, outputs], -1)
        return ops.log(outputs + keras.config.epsilon()) if self.are_probabilities else outputs

    def compute_output_spec(self, outputs: Tensor, images: Tensor) -> keras.KerasTensor:
        return keras.KerasTensor((*images.shape[:3], max(outputs.shape[-1], 2)))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"are_probabilities": self.are_probabilities}


def wrap_custom_model(model: keras.Model, class_count: int) -> keras.Model:
    """Return a copy of `model` that accepts any multiple of 16 and ends in a softmax.

    Raises UserError if its inputs or outputs are incompatible.
    """
    inner = _clone_with_dynamic_size(model)
    multiple, outputs = _probe_model(inner)
    channels = outputs.shape[-1]
    if channels != class_count and (channels, class_count) != (1, 2):
        raise UserError(
            f"Your model outputs {channels} channels, and the data has {class_count} classes."
        )
    is_softmax = channels > 1 and outputs.min() >= 0 and np.allclose(outputs.sum(-1), 1, atol=0.02)
    images = keras.Input((None, None, 3), name="images")
    outputs = inner(PadToMultiple(multiple, name="pad")(images))
    logits = MapsToLogits(is_softmax or _has_sigmoid_output(inner), name="logits")(outputs, images)
    return keras.Model(images, layers.Softmax(name="probabilities")(logits), name="own")


def _clone_with_dynamic_size(model: keras.Model) -> keras.Model:
    config = serialize_model(model)
    shapes = [tuple(tensor.shape) for tensor in getattr(model, "inputs", None) or ()]
    if [(len(shape), shape[-1]) for shape in shapes] != [(4, 3)] or len(model.outputs) != 1:
        raise UserError(
            "Your model must have one output and one input, keras.Input((None, None, 3)), which "
            f"receives RGB in 0..255. Its input shapes are {shapes}."
        )
    if not model.trainable_weights:
        raise UserError("Your model has no trainable weights.")
    for entry in list(iter_config_entries(config)):
        entry.pop("build_config", None)
        entry.pop("compile_config", None)
        for key in {"batch_shape", "build_input_shape"} & entry.keys():
            if entry[key] and len(entry[key]) == 4:
                entry[key] = [None, None, None, entry[key][-1]]
    config["config"]["name"] = "own_model"
    try:
        clone = keras.saving.deserialize_keras_object(config)
        clone(keras.Input((None, None, 3)))  # a Sequential is built by its first call
        clone.set_weights(model.get_weights())
    except (ValueError, TypeError) as error:
        raise UserError(f"Your model must accept images of any size, but: {error}") from error
    return clone


def _probe_model(model: keras.Model) -> tuple[int, np.ndarray]:
    """Return the smallest size multiple that `model` accepts, and its outputs for noise."""
    rng, reason = np.random.default_rng(0), ""
    for multiple in SIZE_MULTIPLES:
        images = rng.uniform(0, 255, (2, 3 * multiple, 5 * multiple, 3)).astype(np.float32)
        try:
            outputs = ops.convert_to_numpy(ops.cast(model(images), "float32"))
        except Exception as error:  # each backend raises different error types
            reason = f"fails for input shape {images.shape}: {error}"
            continue
        if outputs.shape[:-1] == images.shape[:-1]:
            return multiple, outputs
        reason = f"outputs shape {outputs.shape} for input shape {images.shape}."
    raise UserError(f"Your model must preserve the input height and width, but it {reason}")


def _has_sigmoid_output(layer: keras.Layer) -> bool:
    if isinstance(layer, keras.Model):
        operations = layer.operations if hasattr(layer, "operations") else layer.layers
        return _has_sigmoid_output(operations[-1])
    is_operation = type(layer).__name__ == "Sigmoid"
    return is_operation or getattr(layer, "activation", None) is keras.activations.sigmoid
