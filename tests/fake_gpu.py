"""Makes TensorFlow or JAX report a GPU, so that the GPU code paths run on the CPU."""

import sys
from types import SimpleNamespace

from omni_tf.runtime.backend import get_backend_name, get_device

GPU_NAME, MEMORY_BYTES = "Fake GPU", 12 * 2**30


def mock_gpu(patch, capability, is_hidden=False):
    """Patch the backend's device queries. `is_hidden` imitates `set_visible_devices([])`."""
    get_device.cache_clear()
    if get_backend_name() == "jax":
        import jax

        original, stats = jax.local_devices, {"bytes_limit": MEMORY_BYTES}
        gpu = SimpleNamespace(
            platform="gpu", device_kind=GPU_NAME, compute_capability=str(capability)
        )
        gpu.memory_stats = lambda: stats

        def list_local_devices(*args, **options):
            is_omni_tf_caller = sys._getframe(1).f_code.co_name == "get_device"
            return [gpu] if is_omni_tf_caller else original(*args, **options)

        patch.setattr(jax, "local_devices", list_local_devices)
        return
    import tensorflow as tf
    from tensorflow.python.client import device_lib

    def make_device_lister(*devices):
        return lambda device_type=None: [
            device for device in devices if device_type in (None, device.device_type)
        ]

    cpu, gpu = tf.config.list_physical_devices("CPU")[0], tf.config.PhysicalDevice("/gpu:0", "GPU")
    details = {"device_name": GPU_NAME, "compute_capability": divmod(round(10 * capability), 10)}
    local = SimpleNamespace(device_type="GPU", memory_limit=MEMORY_BYTES)
    patch.setattr(tf.config, "list_physical_devices", make_device_lister(cpu, gpu))
    visible_devices = [cpu] if is_hidden else [cpu, gpu]
    patch.setattr(tf.config, "get_visible_devices", make_device_lister(*visible_devices))
    patch.setattr(tf.config.experimental, "get_device_details", lambda _: details)
    patch.setattr(device_lib, "list_local_devices", lambda config: [local])


def raise_oom_error():
    """Raise the error that TensorFlow raises when a GPU runs out of memory."""
    import tensorflow as tf

    raise tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor")
