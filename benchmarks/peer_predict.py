"""The `dinov2` and `pyramid` networks in PyTorch, with random weights, from pixels to labels.

Prints as JSON the median milliseconds for one image, by mode.
"""

import json
import statistics
import sys
import timeit
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional


def build_conv_block(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(True))


def upsample_bilinear(x: Tensor, factor: int) -> Tensor:
    return functional.interpolate(x, scale_factor=factor, mode="bilinear")


class OutputHead(nn.Module):
    """The decoder of both networks from stride 4 to the input resolution."""

    def __init__(self, coarse: int, classes: int) -> None:
        super().__init__()
        self.coarse_classifier, self.refined = (
            nn.Conv2d(coarse, classes, 1),
            nn.Conv2d(32, classes, 1),
        )
        self.unfold, self.mix = nn.ConvTranspose2d(32, 16, 2, 2), build_conv_block(16, 16, 3)
        self.head = nn.ConvTranspose2d(16, classes, 2, 2)

    def forward(self, coarse: Tensor, quarter: Tensor, half: Tensor) -> Tensor:
        logits = upsample_bilinear(self.coarse_classifier(coarse), 4) + self.refined(quarter)
        return upsample_bilinear(logits, 4) + self.head(self.mix(self.unfold(quarter) + half))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.qkv, self.merge = (
            nn.LayerNorm(384),
            nn.Linear(384, 1152),
            nn.Linear(384, 384),
        )
        self.mlp = nn.Sequential(
            nn.LayerNorm(384), nn.Linear(384, 1536), nn.GELU(), nn.Linear(1536, 384)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm(x)).reshape(1, -1, 3, 6, 64).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Dinov2(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.patches, self.norm = nn.Conv2d(3, 384, 16, 16), nn.LayerNorm(384)
        self.stages = nn.ModuleList(
            nn.Sequential(*(Transformer() for _ in range(3))) for _ in range(4)
        )
        self.fuse, self.mix = build_conv_block(1536, 128, 1), build_conv_block(128, 128, 3)
        self.detail_conv1, self.detail_conv2 = (
            build_conv_block(3, 16, 3, 2),
            build_conv_block(16, 32, 3, 2),
        )
        self.unfold = nn.ConvTranspose2d(128, 32, 2, 2)
        self.refine = nn.Sequential(build_conv_block(64, 32, 3), build_conv_block(32, 32, 3))
        self.output_head = OutputHead(128, classes)

    def forward(self, images: Tensor) -> Tensor:
        grid, taps = self.patches(images), []
        x = grid.flatten(2).mT
        for stage in self.stages:
            taps.append(self.norm(x := stage(x)))
        tokens = self.fuse(torch.cat(taps, 2).mT.unflatten(2, grid.shape[2:]))
        tokens, half = tokens + self.mix(tokens), self.detail_conv1(images)
        quarter = self.refine(
            torch.cat([upsample_bilinear(self.unfold(tokens), 2), self.detail_conv2(half)], 1)
        )
        return self.output_head(tokens, quarter, half)


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.main = nn.Sequential(
            build_conv_block(inputs, outputs, 3, stride), build_conv_block(outputs, outputs, 3)[:2]
        )
        self.shortcut = build_conv_block(inputs, outputs, 1, 2)[:2] if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.main(x) + self.shortcut(x))


class Pyramid(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.stem, self.pool = build_conv_block(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)
        self.stages = nn.ModuleList(
            nn.Sequential(Residual(max(64, n // 2), n), Residual(n, n)) for n in (64, 128, 256)
        )
        self.reduce = nn.ModuleList([build_conv_block(256, 64, 1), build_conv_block(64, 32, 1)])
        self.skip = nn.ModuleList(
            [build_conv_block(128, 64, 1), build_conv_block(64, 32, 1), build_conv_block(64, 16, 1)]
        )
        self.mix = nn.ModuleList([build_conv_block(64, 64, 3), build_conv_block(32, 32, 3)])
        self.output_head = OutputHead(256, classes)

    def forward(self, images: Tensor) -> Tensor:
        half = self.stem(images)
        quarter = self.stages[0](self.pool(half))
        eighth = self.stages[1](quarter)
        x = coarse = self.stages[2](eighth)
        for n, fine in enumerate([eighth, quarter]):
            x = self.mix[n](upsample_bilinear(self.reduce[n](x), 2) + self.skip[n](fine))
        return self.output_head(coarse, x, self.skip[2](half))


def measure_latency_ms(predict: Callable[[Tensor], Tensor], image: Tensor) -> float:
    return 1e3 * statistics.median(timeit.repeat(lambda: predict(image), repeat=13, number=1)[2:])


@torch.no_grad()
def main(name: str, height: int, width: int, classes: int) -> None:
    network = {"dinov2": Dinov2, "pyramid": Pyramid}[name](classes)
    network = network.eval().to(memory_format=torch.channels_last)
    image = torch.randint(256, (1, height, width, 3), dtype=torch.uint8)
    torch._inductor.config.freezing = True  # folds batch normalization
    times = {}
    for use_bfloat16 in [False, True][: 1 + torch.ops.mkldnn._is_mkldnn_bf16_supported()]:

        def predict(pixels: Tensor, use_bfloat16: bool = use_bfloat16) -> Tensor:
            with torch.autocast("cpu", torch.bfloat16, enabled=use_bfloat16):
                return network(pixels.permute(0, 3, 1, 2) / 255).argmax(1).byte()

        precision = "bfloat16" if use_bfloat16 else "float32"
        times[f"eager, {precision}"] = measure_latency_ms(predict, image)
        times[f"compiled, {precision}"] = measure_latency_ms(torch.compile(predict), image)
    print(json.dumps(times))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
