"""Correct gradients for 1x1 convolutions with strides above 1, for TensorFlow on a CPU.

oneDNN writes past a buffer in the kernel gradient of such a convolution when it has fewer input
channels than a vector register holds. The gradient is then wrong, or the process gets SIGSEGV.
The same convolution at stride 1 on the subsampled input is equivalent and unaffected.

The gradients are replaced for the operations and not for the layers, because a custom layer can
convolve through a sublayer or through `keras.ops`. All other convolutions keep TensorFlow's.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import tensorflow as tf
from tensorflow.python.framework.ops import _gradient_registry

from omni_tf.runtime.backend import Tensor

GradientFunction = Callable[[Any, Tensor], Sequence[Tensor | None]]


@cache
def register_pointwise_gradients() -> None:
    """Replace the registered gradients. `tf.RegisterGradient` rejects a second registration."""
    replacements = {
        "Conv2D": _differentiate_conv,
        "Conv3D": _differentiate_conv,
        "Conv2DBackpropInput": _differentiate_conv_transpose,
        "Conv3DBackpropInputV2": _differentiate_conv_transpose,
    }
    for op_type, replacement in replacements.items():
        entry = _gradient_registry._registry[op_type]
        entry["type"] = partial(_dispatch_gradient, entry["type"], replacement)


def _dispatch_gradient(
    default: GradientFunction, replacement: GradientFunction, op: Any, upstream: Tensor
) -> Sequence[Tensor | None]:
    is_affected = (
        op.inputs[1].shape[:-2].num_elements() == 1
        and max(op.get_attr("strides")) > 1
        and not (op.get_attr("padding") == b"EXPLICIT" and any(op.get_attr("explicit_paddings")))
    )
    return (replacement if is_affected else default)(op, upstream)


def _convolve_subsampled(op: Any, images: Tensor, kernel: Tensor) -> Tensor:
    subsampled = images[tuple(slice(None, None, stride) for stride in op.get_attr("strides"))]
    return tf.nn.convolution(subsampled, kernel, 1, "VALID", op.get_attr("data_format").decode())


def _differentiate_conv(op: Any, upstream: Tensor) -> Sequence[Tensor | None]:
    inputs = list(op.inputs)
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        outputs = _convolve_subsampled(op, *inputs)
    return tape.gradient(outputs, inputs, upstream)


def _differentiate_conv_transpose(op: Any, upstream: Tensor) -> Sequence[Tensor | None]:
    """Return the gradients of the output shape (None), the kernel and the images."""
    _, kernel, images = op.inputs
    with tf.GradientTape() as tape:
        tape.watch(kernel)
        image_gradient = _convolve_subsampled(op, upstream, kernel)
    return None, tape.gradient(image_gradient, kernel, images), image_gradient
