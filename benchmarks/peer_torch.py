"""The thesis's U-Net in tuned PyTorch, on random data that is already on the device.

Prints the milliseconds of each repeat as JSON, cumulatively after each workload. The times exclude
loading, augmentation and storage.
"""

import argparse
import json
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn


def build_conv_norm(inputs: int, outputs: int, size: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, padding="same", bias=False), nn.BatchNorm2d(outputs)]


class Level(nn.Module):
    """One resolution level of the U-Net, which contains the lower levels."""

    def __init__(self, inputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.encoder_block = self.build_block(inputs, width, dropout=depth <= 1)
        self.inner = Level(width, 2 * width, depth - 1) if depth else None
        if depth:
            self.expand = nn.ConvTranspose2d(2 * width, width, 3, 2, 1, output_padding=1)
            self.decoder_block = self.build_block(2 * width, width, dropout=depth == 1)

    @staticmethod
    def build_block(inputs: int, width: int, dropout: bool) -> nn.Module:
        layers = [
            *build_conv_norm(inputs, width, 3),
            nn.ReLU(True),
            *build_conv_norm(width, width, 3),
        ]
        return nn.Sequential(*layers, nn.ReLU(True), nn.Dropout(0.5) if dropout else nn.Identity())

    def forward(self, x: Tensor) -> Tensor:
        x = self.encoder_block(x)
        if self.inner is None:
            return x
        return self.decoder_block(
            torch.cat([self.expand(self.inner(nn.functional.max_pool2d(x, 2))), x], 1)
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["eager", "bfloat16", "compiled"])
    for name in "height", "width", "filters", "classes", "batch", "steps":
        parser.add_argument(name, type=int)
    parser.add_argument("--workloads", nargs="+", default=["step", "label", "one image"])
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # bfloat16 is far slower on a CPU without hardware support, so `compiled` checks for it.
    has_bfloat16 = device == "cuda" or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    use_bfloat16 = args.mode == "bfloat16" or (args.mode == "compiled" and has_bfloat16)
    if use_bfloat16 and not has_bfloat16:
        return print(json.dumps({}))
    torch.backends.cudnn.benchmark = True
    network = nn.Sequential(
        Level(3, args.filters, 4), *build_conv_norm(args.filters, args.classes, 1)
    )
    network = network.to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(network.parameters(), 1e-4, fused=True)
    size = args.height, args.width
    images = torch.rand(16, *size, 3, device=device).permute(0, 3, 1, 2)
    masks = torch.randint(args.classes, (args.batch, *size), device=device)

    def compute_probabilities(count: int) -> Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=use_bfloat16):
            return network(images[:count]).float().softmax(1)

    def compute_loss() -> Tensor:
        p = compute_probabilities(args.batch)
        targets = (
            masks[:, None] == torch.arange(args.classes, device=device)[:, None, None]
        ).float()
        intersection, actual, predicted = (t.sum((0, 2, 3)) for t in (p * targets, targets, p))
        return 1 - (intersection / (0.5 * actual + 0.5 * predicted + 1e-6)).mean()

    def label_views() -> tuple[Tensor, Tensor]:
        p = compute_probabilities(16)
        return p.mean(0).argmax(0).byte(), p.var(0).sum()

    def predict() -> Tensor:
        return compute_probabilities(1).argmax(1).byte()

    if args.mode == "compiled":
        torch._inductor.config.freezing = True  # folds batch normalization for inference
        compute_loss, label_views, predict = map(
            torch.compile, (compute_loss, label_views, predict)
        )

    def train_step() -> None:
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()

    def time_workload(workload: Callable[[], object], calls: int) -> list[float]:
        times = []
        for count in 2, calls, calls, calls:  # the first repeat is a warm-up
            start = time.perf_counter()
            for _ in range(count):
                workload()
            if device == "cuda":
                torch.cuda.synchronize()
            times.append(1e3 * (time.perf_counter() - start) / count)
        return times[1:]

    workloads = {
        "step": (train_step, args.steps),
        "label": (label_views, max(1, args.steps // 2)),
        "one image": (lambda: predict().cpu(), 2 * args.steps),
    }
    results = {}
    for name in args.workloads:
        network.train(name == "step")
        with torch.set_grad_enabled(name == "step"):
            results[name] = time_workload(*workloads[name])
        print(json.dumps(results), flush=True)


if __name__ == "__main__":
    main()
