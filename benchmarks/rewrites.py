"""Measures the speedup of each layer rewrite: the time without it over the time with all of them.

    python benchmarks/rewrites.py [--scale gpu] [--precision float32] [--once] [--cpu-time]

The variants alternate, so that background load affects all of them equally. --once times each
rewrite only in the first network that uses it. --cpu-time measures the CPU time of one thread,
which is more stable than wall time on a busy machine.
"""

import os
import time
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import tyro

from omni_tf.runtime.backend import compile_layer, get_backend_name, get_device
from omni_tf.runtime.startup import start_keras

CLASS_COUNT = 20
NetworkArguments = tuple[str, str | None, int]  # the model, backbone and width
BatchShape = tuple[int, int, int]
SCALES: dict[str, list[tuple[NetworkArguments, BatchShape]]] = {
    "tiny": [(("unet", None, 2), (2, 32, 32))],  # a smoke test of the GPU rewrites on any device
    "cpu": [
        (("unet", None, 32), (2, 96, 128)),
        (("deeplabv3plus", "resnet18", 0), (2, 128, 128)),
        (("pyramid", "resnet18", 0), (4, 128, 128)),
        (("dinov2", "small", 0), (1, 384, 384)),
    ],
    "gpu": [
        (("unet", None, 64), (16, 256, 512)),
        (("deeplabv3plus", "resnet50", 0), (8, 512, 512)),
    ],
}
# These fix defects of the built-in layers, so their speed does not decide whether they stay.
WORKAROUNDS = {"DuplicatedInputConv", "TrainingConvTranspose", "FrozenConv"}
# Only its inference is timed, because the default recipe freezes the encoder.
FROZEN_MODEL = "dinov2"

Workload = Callable[[], object]


def compare_workloads(
    optimized: Workload, variants: dict[str, Workload], clock: Callable[[], float], repeats: int
) -> None:
    """Print a table row for each of `variants`, which each omit one rewrite of `optimized`."""
    workloads = [optimized, *variants.values()]
    times = np.zeros((1 + repeats, len(workloads)))
    for repeat, index in np.ndindex(times.shape):
        start = clock()
        workloads[index]()
        times[repeat, index] = 1e3 * (clock() - start)
    optimized_ms, *variant_times = times[1:].T  # the first call compiles
    for name, variant_ms in zip(variants, variant_times, strict=True):
        low, ratio, high = np.percentile(variant_ms / optimized_ms, [25, 50, 75])
        medians = f"{np.median(optimized_ms):,.1f} | {np.median(variant_ms):,.1f}"
        print(f"| {name} | {medians} | {ratio:.2f} ({low:.2f} to {high:.2f}) |", flush=True)


def build_workloads(
    arguments: NetworkArguments,
    shape: BatchShape,
    precision: str,
    on_gpu: bool,
    skipped: set[str],
) -> list[tuple[Workload, dict[str, Workload]]]:
    """Return the optimized workload and its variants, for inference and for training."""
    import keras

    from omni_tf.models.catalog import build_network
    from omni_tf.models.optimized.rewrites import (
        get_inference_layers,
        get_training_layers,
        optimize_for_inference,
        optimize_for_training,
    )
    from omni_tf.tasks.losses import TverskyLoss
    from omni_tf.training.optimizers import Adam, FusedAdam

    rng, base_model = np.random.default_rng(0), build_network(*arguments, CLASS_COUNT)
    images = keras.ops.convert_to_tensor(rng.uniform(0, 255, (*shape, 3)), "float32")
    masks = keras.ops.convert_to_tensor(rng.integers(CLASS_COUNT, size=shape), "int32")
    adam = FusedAdam if get_backend_name() == "tensorflow" else Adam

    def build_train_step(network: keras.Model, optimizer: Any = adam) -> Workload:
        network.compile(optimizer(1e-4), TverskyLoss(from_logits=True))
        return lambda: network.train_on_batch(images, masks)

    def build_predict_step(network: keras.Model) -> Workload:
        predict = compile_layer(network)
        return lambda: float(predict(images)[0, 0, 0, 0])

    def build_variants(
        phase: str, optimize: Any, layer_types: Any, build_step: Callable[..., Workload]
    ) -> tuple[Workload, dict[str, Workload]]:
        network, variants = optimize(base_model, precision, layer_types), {}
        used = {type(layer).__name__ for layer in network.layers} - WORKAROUNDS
        for layer_type in layer_types:
            name = f"{phase}: {layer_type.__name__}"
            if layer_type.__name__ in used and name not in skipped:
                others = [other for other in layer_types if other is not layer_type]
                variants[name] = build_step(optimize(base_model, precision, others))
        return build_step(network), variants

    layer_types = get_inference_layers(on_gpu)
    inference = build_variants("inference", optimize_for_inference, layer_types, build_predict_step)
    if (name := "inference: folded batch normalization") not in skipped:
        unfolded = optimize_for_training(base_model, precision, layer_types)
        inference[1][name] = build_predict_step(unfolded)
    if arguments[0] == FROZEN_MODEL:
        return [inference]

    layer_types = get_training_layers(on_gpu)
    training = build_variants("training", optimize_for_training, layer_types, build_train_step)
    if adam is FusedAdam and (name := "training: FusedAdam") not in skipped:
        network = optimize_for_training(base_model, precision, layer_types)
        training[1][name] = build_train_step(network, Adam)
    return [inference, training]


def main(
    scale: Literal["tiny", "cpu", "gpu"] = "cpu",
    precision: str | None = None,
    once: bool = False,
    cpu_time: bool = False,
    repeats: int = 15,
) -> None:
    if cpu_time:
        os.environ |= {"TF_NUM_INTRAOP_THREADS": "1", "TF_NUM_INTEROP_THREADS": "1"}
    start_keras(is_training=True)
    precision = precision or get_device().precision
    on_gpu = get_device().is_gpu or scale == "tiny"
    clock = time.process_time if cpu_time else time.perf_counter
    skipped: set[str] = set()
    for arguments, shape in SCALES[scale]:
        print(f"\n{arguments}, {shape}, {precision}\n")
        print("| rewrite | with, ms | without, ms | ratio (quartiles) |")
        for optimized, variants in build_workloads(arguments, shape, precision, on_gpu, skipped):
            compare_workloads(optimized, variants, clock, repeats)
            if once:
                skipped.update(variants)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
