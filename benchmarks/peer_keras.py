"""The thesis's U-Net in stock Keras: `fit` and `predict` in float32, on arrays in memory.

Prints the milliseconds of each repeat as JSON. Single-image prediction is omitted, because it can
take seconds; see `models/optimized/cpu_layers.py`.
"""

import json
import sys
import time
from collections.abc import Callable

import numpy as np

from omni_tf.runtime.startup import start_keras


def main(height: int, width: int, filters: int, classes: int, batch: int, steps: int) -> None:
    start_keras()
    import keras

    from omni_tf.models.unet import build_unet
    from omni_tf.tasks.losses import TverskyLoss

    network, rng = build_unet(classes, filters), np.random.default_rng(0)
    network.compile(keras.optimizers.Adam(1e-4), TverskyLoss())
    images = rng.integers(256, size=(max(batch * steps, 16), height, width, 3)).astype("f")
    masks = rng.integers(classes, size=(batch * steps, height, width))

    def label_views() -> object:
        p = network.predict_on_batch(images[:16])
        return p.mean(0).argmax(-1), p.var(0).sum()

    def time_workload(workload: Callable[[], object], call_count: int = 1) -> list[float]:
        times = []
        for _ in range(4):  # the first repeat is a warm-up
            start = time.perf_counter()
            workload()
            times.append(1e3 * (time.perf_counter() - start) / call_count)
        return times[1:]

    results = {
        "step": time_workload(
            lambda: network.fit(images[: len(masks)], masks, batch, verbose=0), steps
        ),
        "label": time_workload(label_views),
    }
    print(json.dumps(results))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
