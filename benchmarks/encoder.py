"""Times DINOv2-small's feature extraction for one image, for docs/performance.md.

    python benchmarks/encoder.py

The peer is the same network in PyTorch, with random weights and its fused attention.
"""

import time

import tyro
from commands import time_process

GRID, REPEATS = (26, 34), 10

TORCH_SCRIPT = f"""
import time, torch
layer = torch.nn.TransformerEncoderLayer(384, 6, 1536, 0, "gelu", batch_first=True, norm_first=True)
blocks = torch.nn.TransformerEncoder(layer, 12, enable_nested_tensor=False)
patches = torch.nn.Conv2d(3, 384, 14, 14)
for dtype in torch.float32, torch.bfloat16:
    blocks.to(dtype), patches.to(dtype)
    image, times = torch.rand(1, 3, {14 * GRID[0]}, {14 * GRID[1]}, dtype=dtype), []
    with torch.no_grad():
        for _ in range({REPEATS} + 1):
            start = time.perf_counter()
            blocks(patches(image).flatten(2).mT)
            times.append(time.perf_counter() - start)
    print(f"PyTorch, {{dtype}}: {{sorted(times)[len(times) // 2]:.3f}} s")
"""


def main(torch_python: str = ".venv-torch/bin/python") -> None:
    import numpy as np

    from omni_tf.runtime.startup import start_keras

    start_keras()
    from omni_tf.models.catalog import build_network, load_pretrained
    from omni_tf.models.feature_extraction import build_encode_function

    network = build_network("dinov2", "small", 0, 2)
    load_pretrained(network, "small", None)
    image = np.random.default_rng(0).integers(256, size=(16 * GRID[0], 16 * GRID[1], 3), dtype="B")
    for precision in "float32", "mixed_bfloat16":
        encode, times = build_encode_function(network, precision), []
        for _ in range(REPEATS + 1):
            start = time.perf_counter()
            encode(image)
            times.append(time.perf_counter() - start)
        print(f"omni-tf, {precision}: {np.median(times):.3f} s")
    for _, line in time_process("-c", TORCH_SCRIPT, python=torch_python).lines:
        print(line, end="")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
