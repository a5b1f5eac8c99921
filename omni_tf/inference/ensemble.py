"""Data and model distillation: predictions averaged over views and networks, on the device."""

from collections.abc import Sequence

import keras
import numpy as np
from keras import ops

from omni_tf.config.settings import SIZE_MULTIPLE, Views
from omni_tf.datasets.augmentation import apply_color_jitter, flip_where
from omni_tf.runtime.backend import Tensor
from omni_tf.tasks.codec import Codec


def sample_view_parameters(views: Views, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each view of one image is flipped, and its four color factors."""
    rng = np.random.default_rng(seed)
    alternating = np.arange(views.count) % 2 == 1
    flips = rng.random(views.count) < 0.5 if views.random_flips else alternating
    return flips & views.flips, rng.uniform(*views.jitter, (views.count, 4)).astype(np.float32)


class Ensemble(keras.Layer):
    """Returns the mean outputs as `maps`, or with `decoding`, `labels` and two uncertainties.

    `aleatoric` is the variance over views and `epistemic` the variance over networks. Each is
    summed over the output channels and the pixels of `valid_mask`.
    """

    def __init__(
        self, networks: Sequence[keras.Model], codec: Codec, views: Views, decoding: str | None
    ) -> None:
        super().__init__(dtype="float32")
        self.networks, self.codec = list(networks), codec
        self.views, self.decoding = views, decoding
        self.built = True

    def call(
        self,
        images: Tensor,
        flips: Tensor,
        color_factors: Tensor,
        valid_mask: Tensor,
        features: Tensor = None,
    ) -> dict[str, Tensor]:
        """Predict a batch with shapes (N, H, W, 3), (N, views), (N, views, 4) and (N, H, W).

        If the encoder's `features` of the unaugmented images are provided, the networks are heads.
        """
        views = self.views
        view_scales = np.resize(np.repeat(views.scales, views.per_scale), views.count)
        by_scale = []  # by scale, then by network: (N, view, H, W, channels)
        for scale in dict.fromkeys(views.scales):
            view_indices = np.flatnonzero(view_scales == scale)
            parameters = (ops.take(x, view_indices, axis=1) for x in (flips, color_factors))
            by_scale.append(self._predict_views(images, features, scale, *parameters))
        by_network = [
            _compute_mean(list(map(_sum_over_views, network_outputs)), views.count)
            for network_outputs in zip(*by_scale, strict=True)
        ]
        mean = _compute_mean(by_network, len(by_network))
        if not self.decoding:
            return {"maps": mean}

        valid_mask = valid_mask[:, :: self.codec.stride, :: self.codec.stride]

        def compute_variance(deviations: Sequence[Tensor], count: int) -> Tensor:
            if count == 1:
                return ops.zeros(images.shape[0])
            squares = (ops.sum(ops.square(d), axis=(1, 4)) for d in deviations)
            return ops.sum(ops.where(valid_mask, sum(squares), 0.0), axis=(1, 2)) / count

        view_deviations = [_compute_mean(group, len(group)) - mean[:, None] for group in by_scale]
        network_deviations = [(outputs - mean)[:, None] for outputs in by_network]
        return {
            "labels": self.codec.decode_labels(mean, valid_mask, soft=self.decoding == "soft"),
            "aleatoric": compute_variance(view_deviations, views.count),
            "epistemic": compute_variance(network_deviations, len(by_network)),
        }

    def _predict_views(
        self, images: Tensor, features: Tensor, scale: float, flips: Tensor, color_factors: Tensor
    ) -> list[Tensor]:
        count, height, width, _ = images.shape
        multiples = (max(1, round(side * scale / SIZE_MULTIPLE)) for side in (height, width))
        size = tuple(SIZE_MULTIPLE * multiple for multiple in multiples)
        views = ops.repeat(ops.cast(images, "float32"), flips.shape[1], axis=0)
        flips = ops.reshape(flips, (-1,))
        may_flip = self.views.count > 1 or self.views.random_flips
        if self.views.jitter != (1, 1):
            views = apply_color_jitter(views, ops.reshape(color_factors, (-1, 4)))
        views = _resize_if_needed(flip_where(flips, views) if may_flip else views, size)
        output_size = height // self.codec.stride, width // self.codec.stride
        inputs, predictions = views if features is None else [views, features], []
        for network in self.networks:
            outputs = _resize_if_needed(self.codec.apply_activation(network(inputs)), output_size)
            outputs = self.codec.undo_flip(flips, outputs) if may_flip else outputs
            predictions.append(ops.reshape(outputs, (count, -1, *outputs.shape[1:])))
        return predictions


def _sum_over_views(outputs: Tensor) -> Tensor:
    return outputs[:, 0] if outputs.shape[1] == 1 else ops.sum(outputs, axis=1)


def _compute_mean(tensors: Sequence[Tensor], divisor: int) -> Tensor:
    """Return the sum of `tensors` over `divisor`, with no operation for a single tensor."""
    total = sum(tensors[1:], tensors[0])
    return total if divisor == 1 else total / divisor


def _resize_if_needed(images: Tensor, size: tuple[int, ...]) -> Tensor:
    return images if tuple(images.shape[1:3]) == size else ops.image.resize(images, size)
