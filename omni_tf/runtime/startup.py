"""Keras start-up: the environment variables that precede the import, and failure diagnostics."""

import gc
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from functools import cache
from importlib import import_module, metadata

from omni_tf.runtime.backend import (
    are_gpus_hidden,
    get_backend_name,
    get_device,
    has_cpu_feature,
    is_onednn_enabled,
)
from omni_tf.runtime.files import get_cache_root
from omni_tf.runtime.logs import logger
from omni_tf.runtime.messages import UserError

HOSTS_VARIABLE = "KERAS_DISTRIBUTION_NUM_PROCESSES"
LOG_LEVEL_VARIABLE = "TF_CPP_MIN_LOG_LEVEL"  # JAX reads it too
BANNER_PATTERN = re.compile(
    r"$|I\d{4} |WARNING: All log messages|To enable the following|=== Source Location|external/"
)
LOG_PREFIX = re.compile(r"^[WEF]\d{4} [^\]]*\] ")
# Waits for stdin to close, and then copies the file behind its stdout to stderr.
PRINT_LOG_SCRIPT = "import os; os.read(0, 1); os.lseek(1, 0, 0); os.write(2, open(1, 'rb').read())"


def enable_onednn() -> None:
    """Enable oneDNN on x86. TensorFlow disables it on some processors where it is much faster.

    Call this only in omni-tf's command-line process. The setting applies to all models, and without
    AVX-512 it slows a plain Conv2D at batch size 1 hundreds of times; see `cpu_layers`.
    """
    if platform.machine() in ("x86_64", "AMD64"):
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")


def is_onednn_unused() -> bool:
    """Return whether oneDNN is disabled on an AVX2 CPU only by TensorFlow's default."""
    is_unset = get_backend_name() == "tensorflow" and "TF_ENABLE_ONEDNN_OPTS" not in os.environ
    return is_unset and has_cpu_feature("AVX2") and not is_onednn_enabled()


def start_keras(is_training: bool = False) -> None:
    """Import Keras and detect the device, suppressing the libraries' start-up banners."""
    is_first_call = not get_device.cache_info().currsize
    # The causes of CUDA failures are logged only as warnings, which level 1 keeps.
    os.environ.setdefault(LOG_LEVEL_VARIABLE, "1" if _is_gpu_expected() else "3")
    _enable_memory_growth()
    _enable_compilation_cache()
    # Keras asks JAX for int64 indices; int32 holds them as well.
    warnings.filterwarnings("ignore", "Explicitly requested dtype int64", module="keras")
    try:
        with capture_stderr() as log_messages, _disable_gc():
            if is_training and os.environ.get(HOSTS_VARIABLE, "1") != "1":
                _initialize_distribution()
            device = get_device()
            if is_training:
                with suppress(ImportError):  # on JAX, Keras would import it later, with banners
                    import_module("tensorflow")
    except ModuleNotFoundError as error:
        raise UserError(
            f"Keras cannot start: {error}. Install that package, or set KERAS_BACKEND to "
            "a backend that is installed (tensorflow or jax)."
        ) from error
    except UserError:
        raise
    except Exception as error:  # the errors of drivers and plugins share no base class
        reason = f"{type(error).__name__} {error}".strip()
        raise UserError(f"Keras cannot start: {reason}\nSee docs/install.md.") from error
    if is_first_call and not device.is_gpu and _is_gpu_expected():
        logger.warning(f"No GPU is used. {_describe_missing_gpu(log_messages)}")


def _is_gpu_expected() -> bool:
    """Return whether NVIDIA's driver is installed, or the compiler that both GPU extras install."""
    compilers = metadata.distributions(name="nvidia-cuda-nvcc-cu12")
    return bool(shutil.which("nvidia-smi") or list(compilers))


def _describe_missing_gpu(log_messages: list[str]) -> str:
    is_jax = get_backend_name() == "jax"
    if sys.platform == "win32":
        return "On Windows, TensorFlow and JAX support GPUs only in WSL2. See docs/install.md."
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        return f"CUDA_VISIBLE_DEVICES={visible} hides the GPU."
    if is_jax and os.environ.get("JAX_PLATFORMS") == "cpu":
        return "JAX_PLATFORMS=cpu hides the GPU."
    if are_gpus_hidden():
        return "tf.config.set_visible_devices hides the GPU."
    hint = (
        f"A GPU needs NVIDIA's driver and the `{'jax-cuda' if is_jax else 'cuda'}` extra; see "
        f"docs/install.md. {LOG_LEVEL_VARIABLE}=0 shows the full log."
    )
    return "\n  ".join([hint, *log_messages])


@cache
def _initialize_distribution() -> None:
    import keras

    if get_backend_name() != "jax":
        raise UserError(f"{HOSTS_VARIABLE} above 1 (several hosts) needs KERAS_BACKEND=jax.")
    keras.distribution.initialize()


def _enable_memory_growth() -> None:
    """Allocate GPU memory on demand, so that several processes can use one GPU."""
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    if not os.environ.keys() & {"XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"}:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def _enable_compilation_cache() -> None:
    """Enable JAX's persistent compilation cache, unless the environment already configures it.

    TensorFlow's cache is not used: its keys omit the GPU and version, and a corrupt entry is fatal.
    """
    directory = get_cache_root() / "compiled"
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
    if os.access(directory, os.W_OK):  # prediction must work with a read-only cache
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(directory / "jax"))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


@contextmanager
def _disable_gc() -> Iterator[None]:
    """Disable garbage collection, which wastes a second on the objects that imports create."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def capture_stderr() -> Iterator[list[str]]:
    """Capture file descriptor 2. After the block, the yielded list has its lines, without banners.

    They are printed if the block raises. If native code aborts the process, a watchdog process
    prints the log.
    """
    log_messages: list[str] = []
    log = None
    if os.environ.get(LOG_LEVEL_VARIABLE) != "0":
        with suppress(OSError):  # there may be no writable temporary directory
            log = tempfile.TemporaryFile()  # noqa: SIM115
    if log is None:
        yield log_messages
        return
    sys.stderr.flush()
    command = [sys.executable, "-I", "-S", "-c", PRINT_LOG_SCRIPT]
    watchdog = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, start_new_session=True)
    with log, watchdog:
        original_stderr, failed = os.dup(2), False
        try:
            os.dup2(log.fileno(), 2)
            # A Windows console stream raises OSError while its descriptor is a file. This one is
            # never closed, since logging handlers that are created in the block keep it.
            stream = open(2, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
            with redirect_stderr(stream):
                yield log_messages
            stream.flush()
        except Exception:
            failed = True
            raise
        finally:
            watchdog.kill()
            os.dup2(original_stderr, 2)
            os.close(original_stderr)
            log.seek(0)
            lines = log.read().decode(errors="backslashreplace").splitlines()
            log_messages += (
                LOG_PREFIX.sub("", line) for line in lines if not BANNER_PATTERN.match(line)
            )
            if failed and log_messages:
                print(*log_messages, sep="\n", file=sys.stderr)
