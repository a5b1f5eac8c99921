"""Device detection, compilation and out-of-memory errors, on TensorFlow and JAX."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from omni_tf.runtime.messages import UserError

DEFAULT_GPU_MEMORY = 16 * 2**30
ISAS_WITHOUT_BFLOAT16 = ("SSE41", "AVX", "AVX512_CORE", "AVX512_CORE_VNNI")
OUT_OF_MEMORY_PATTERN = re.compile(
    "ResourceExhausted|RESOURCE_EXHAUSTED|MemoryError|[Oo]ut of memory|OUT_OF_MEMORY|_ALLOC_FAILED"
)

Tensor = Any  # the backends' tensor types share no base class


@dataclass(frozen=True)
class Device:
    """The type of device that trains and predicts."""

    name: str = "CPU"
    gpu_memory: int = 0  # bytes
    capability: float = 0.0  # CUDA compute capability
    count: int = 1  # across all hosts
    bfloat16_cpu: bool = False  # the CPU has bfloat16 instructions, and oneDNN is enabled

    @property
    def is_gpu(self) -> bool:
        return self.gpu_memory > 0

    @property
    def precision(self) -> str:
        """Return the fastest Keras dtype policy that the hardware supports natively."""
        if self.capability >= 8 or self.bfloat16_cpu:
            return "mixed_bfloat16"
        return "mixed_float16" if self.capability >= 7 else "float32"


def get_backend_name() -> str:
    import keras

    return str(keras.backend.backend())


def has_cpu_feature(feature: str) -> bool:
    from numpy._core._multiarray_umath import __cpu_features__

    return bool(__cpu_features__[feature])


def is_onednn_enabled() -> bool:
    from tensorflow.python.util._pywrap_util_port import IsMklEnabled

    return bool(IsMklEnabled())


def _allows_onednn_bfloat16() -> bool:
    """Return False if ONEDNN_MAX_CPU_ISA limits oneDNN to instructions without bfloat16."""
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper()
    return not (limit.startswith("AVX2") or limit in ISAS_WITHOUT_BFLOAT16)


@cache
def list_devices() -> list[Any]:
    """Return the GPUs of all hosts; without any, the CPU devices."""
    if get_backend_name() == "jax":
        import jax

        return jax.devices()
    if get_backend_name() != "tensorflow":
        raise UserError(f"KERAS_BACKEND is {get_backend_name()}; set it to tensorflow or jax.")
    import tensorflow as tf

    return tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")


@cache
def get_device() -> Device:
    count = len(list_devices())
    if get_backend_name() == "jax":
        import jax

        device = jax.local_devices()[0]
        if device.platform != "gpu":
            return Device(count=count)
        memory = (device.memory_stats() or {}).get("bytes_limit", DEFAULT_GPU_MEMORY)
        return Device(device.device_kind, memory, float(device.compute_capability), count)

    import tensorflow as tf
    from tensorflow.python.client.device_lib import list_local_devices
    from tensorflow.python.eager.context import context

    tf.get_logger().setLevel("ERROR")
    gpus = tf.config.get_visible_devices("GPU")
    if not gpus:
        has_bfloat16 = has_cpu_feature("AVX512BF16") and is_onednn_enabled()
        return Device(count=count, bfloat16_cpu=has_bfloat16 and _allows_onednn_bfloat16())
    details = tf.config.experimental.get_device_details(gpus[0])
    # Without the config, this would also initialize hidden GPUs, and ignore a memory limit.
    local_devices = list_local_devices(context().config)
    memory = next(device.memory_limit for device in local_devices if device.device_type == "GPU")
    major, minor = details.get("compute_capability", (0, 0))
    return Device(details.get("device_name", "GPU"), max(memory, 1), major + minor / 10, count)


def are_gpus_hidden() -> bool:
    """Return whether `tf.config.set_visible_devices` has hidden all physical GPUs."""
    if get_backend_name() != "tensorflow":
        return False
    import tensorflow as tf

    return bool(tf.config.list_physical_devices("GPU")) and not get_device().is_gpu


class OutOfMemoryError(UserError):
    """The device or the host ran out of memory. A smaller batch may fit."""


@contextmanager
def translate_oom_errors(hint: str) -> Iterator[None]:
    """Convert the backends' out-of-memory errors to an `OutOfMemoryError` that includes `hint`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if not OUT_OF_MEMORY_PATTERN.search(f"{type(error).__name__} {error}"):
            raise
        name = "CPU" if isinstance(error, MemoryError) else get_device().name
        raise OutOfMemoryError(
            f"The {name} ran out of memory. {hint} If other programs use its memory, stop them "
            "and repeat the command."
        ) from error


def compute_argmax(values: Tensor, axis: int = -1) -> Tensor:
    """Return the indices of the maxima along `axis`.

    `keras.ops.argmax` special-cases -0 with bit operations that are slow and cannot be exported.
    """
    if get_backend_name() == "jax":
        return values.argmax(axis)
    import tensorflow as tf

    return tf.argmax(values, axis, tf.int32)


def uses_xla(has_convolutions: bool = True) -> bool:
    """Return whether to compile with XLA. On a CPU, oneDNN is faster for convolutions."""
    device = get_device()
    return get_backend_name() == "jax" or (
        device.capability > 0 if device.is_gpu else not has_convolutions
    )


def compile_layer(layer: Any, has_convolutions: bool = True) -> Callable[..., Any]:
    """Return a built layer as one compiled function, whose results stay on the device."""
    if get_backend_name() == "jax":
        import jax

        # As arguments, the weights are not embedded in the program as constants.
        trainable = [variable.value for variable in layer.trainable_variables]
        non_trainable = [variable.value for variable in layer.non_trainable_variables]
        call = jax.jit(lambda *args: layer.stateless_call(*args)[0])
        return lambda *inputs: call(trainable, non_trainable, *inputs)

    import tensorflow as tf

    return tf.function(layer, autograph=False, jit_compile=uses_xla(has_convolutions))


def wait_for_outputs(outputs: Any) -> Any:
    """Return `outputs` once they are computed, so that JAX raises its asynchronous errors here."""
    if get_backend_name() == "jax":
        import jax

        jax.block_until_ready(outputs)
    return outputs
