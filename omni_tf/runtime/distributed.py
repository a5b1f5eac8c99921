"""Data-parallel training on several devices and hosts, with the backends' native strategies.

JAX compiles one program for the global batch. TensorFlow runs a replica of the step on each device,
so a sum over the global batch requires an all-reduce.
"""

import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from omni_tf.runtime.backend import Tensor, get_backend_name, list_devices
from omni_tf.runtime.files import read_json, write_json
from omni_tf.runtime.logs import logger
from omni_tf.runtime.messages import UserError

POLL_SECONDS = 0.2
REPLICA_SEED_STRIDE = 1_000_003
DONE, FAILED = "done", "failed"
_message_directories: list[Path] = []


@dataclass(frozen=True)
class Cluster:
    """The position of this process among the hosts."""

    host_index: int = 0
    host_count: int = 1

    @property
    def is_chief(self) -> bool:
        """Return whether this is host 0, the only one that writes to the run directory."""
        return self.host_index == 0

    @property
    def shard(self) -> tuple[int, int]:
        return self.host_index, self.host_count

    def choose_device_count(self, sub_batch_sizes: Sequence[int]) -> int:
        """Return how many devices train: all if their count divides each sub-batch, else 1."""
        available = len(list_devices())
        if not any(size % available for size in sub_batch_sizes):
            return available
        sizes_text = " + ".join(str(size) for size in sub_batch_sizes if size)
        message = (
            f"A batch of {sizes_text} images does not divide among {available} devices. Omit "
            f"--batch-size and --unlabeled-share, or make each sub-batch a multiple of {available}."
        )
        if self.host_count > 1:
            raise UserError(message)
        logger.warning(f"Training on one device. {message}")
        return 1

    def create_scope(self, device_count: int) -> AbstractContextManager[Any]:
        """Return a context in which new variables are replicated and `fit` shards its batches."""
        return _get_strategy().scope() if device_count > 1 else nullcontext()


# Cached, since the collective operations of two TensorFlow strategies in one process collide.
@cache
def _get_strategy() -> Any:
    if get_backend_name() == "jax":
        from keras.distribution import DataParallel

        return DataParallel(devices=list_devices(), auto_shard_dataset=False)
    import tensorflow as tf

    return tf.distribute.MirroredStrategy(list_devices())


@cache
def get_cluster() -> Cluster:
    if get_backend_name() != "jax":
        return Cluster()
    import jax

    return Cluster(jax.process_index(), jax.process_count())


def _get_replica_context() -> Any:
    """Return the context of the running replica, if there are several."""
    if get_backend_name() != "tensorflow":
        return None
    import tensorflow as tf

    context = tf.distribute.get_replica_context()
    return context if context and context.num_replicas_in_sync > 1 else None


def count_replicas() -> int:
    return context.num_replicas_in_sync if (context := _get_replica_context()) else 1


def split_replica_seeds(network: Any) -> None:
    """Give each replica different dropout masks. TensorFlow mirrors the state of a SeedGenerator.

    The seed is offset as it is drawn, so the state and the checkpoints do not depend on replicas.
    """
    for layer in network._flatten_layers():
        for generator in layer._seed_generators:
            generator.next = partial(_draw_replica_seed, generator)


def _draw_replica_seed(generator: Any, ordered: bool = True) -> Tensor:
    from keras import ops

    seed = type(generator).next(generator, ordered)
    if context := _get_replica_context():
        # The second element counts the draws, and layers often have consecutive first elements.
        offset = ops.cast(context.replica_id_in_sync_group, seed.dtype) * REPLICA_SEED_STRIDE
        seed += offset * ops.array([1, 0], seed.dtype)
    return seed


def compute_global_sum(value: Tensor) -> Tensor:
    return context.all_reduce("SUM", value) if (context := _get_replica_context()) else value


def compute_global_mean(value: Tensor) -> Tensor:
    return compute_global_sum(value) / count_replicas() if _get_replica_context() else value


def shift_global_batch(values: Tensor) -> Tensor:
    """Return `values` rolled by one along the global batch. No gradient crosses replicas."""
    from keras import ops

    last = values[-1:]
    if context := _get_replica_context():
        last_by_replica = ops.roll(context.all_gather(ops.stop_gradient(last), axis=0), 1, axis=0)
        last = ops.reshape(last_by_replica[context.replica_id_in_sync_group], last.shape)
    return ops.concatenate([last, values[:-1]])


@contextmanager
def open_host_channel(directory: Path) -> Iterator[None]:
    """Write the chief's messages to files in `directory`, and send DONE or FAILED on exit.

    A collective operation would time out while the chief computes pseudo-labels for hours.
    """
    _message_directories.append(directory)
    status = FAILED
    try:
        yield
        status = DONE
    finally:
        send_to_hosts(status)
        _message_directories.clear()


def send_to_hosts(message: str) -> None:
    """Send the absolute path of a model directory, or DONE or FAILED, to the other hosts."""
    for directory in _message_directories:
        index = len(list(directory.glob("[0-9]*.json")))
        write_json(directory / f"{index}.json", message)


def receive_model_paths(directory: Path) -> Iterator[Path]:
    """Yield each model directory that the chief sends. JAX stops this host if the chief dies."""
    for index in itertools.count():
        while not (directory / f"{index}.json").exists():
            time.sleep(POLL_SECONDS)
        message = read_json(directory / f"{index}.json")
        if message == FAILED:
            raise UserError("The command failed on process 0. See that process's output.")
        if message == DONE:
            return
        yield Path(message)
