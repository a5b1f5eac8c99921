"""The features of a frozen encoder, computed once per image and shared between models."""

import hashlib
from collections.abc import Callable, Sequence
from functools import cache, partial
from threading import Lock
from typing import Any, Protocol

import keras
import numpy as np
from keras import ops

from omni_tf.config import Size
from omni_tf.models.heads import extract_encoder, get_feature_layout
from omni_tf.models.optimized.rewrites import get_inference_layers, optimize_for_inference
from omni_tf.runtime.backend import Tensor, compile_layer, get_device
from omni_tf.storage.feature_cache import FeatureCache

ENCODER_THREADS = 2  # a single image occupies all cores only during large matrix products

EncodeFunction = Callable[[np.ndarray], np.ndarray]

# The latest encoder, by digest: compilation takes seconds, and consecutive models share it.
_encoder_cache: dict[str, EncodeFunction] = {}


class FeatureSource(Protocol):
    """Provides the float16 features of uint8 images, with one token per patch."""

    channels: int
    patch_size: int

    def reserve_capacity(self, count: int, input_size: Size) -> None:
        """Prepare to pin `count` images of `input_size`, or raise UserError if they exceed it."""

    def pin_features(self, image: np.ndarray) -> Any:
        """Encode `image` unless its features are stored, and return a key for `map_features`."""

    def map_features(
        self, key: Any, input_size: Size, read_image: Callable[[], np.ndarray]
    ) -> np.ndarray:
        """Return the features pinned as `key`. If they were evicted, encode `read_image()`."""


class InMemoryFeatures:
    """A `FeatureSource` that writes no files and retains all features for its lifetime."""

    def __init__(self, encode: EncodeFunction, channels: int, patch_size: int) -> None:
        self.encode, self.channels, self.patch_size = encode, channels, patch_size
        self._features: dict[str, np.ndarray] = {}

    def reserve_capacity(self, count: int, input_size: Size) -> None:
        """Do nothing: memory is allocated on demand."""

    def pin_features(self, image: np.ndarray) -> str:
        key = f"{image.shape} {hashlib.sha256(np.ascontiguousarray(image).data).hexdigest()}"
        if key not in self._features:
            self._features[key] = self.encode(image)
        return key

    def map_features(
        self, key: str, input_size: Size, read_image: Callable[[], np.ndarray]
    ) -> np.ndarray:
        return self._features[key]

    def get_features(self, image: np.ndarray) -> np.ndarray:
        return self._features[self.pin_features(image)]


def build_feature_cache(network: keras.Model, precision: str) -> FeatureCache:
    """Return the disk cache of the features of `network`'s encoder."""
    encode, digest = _get_shared_encode_function(network, precision)
    return FeatureCache(encode, digest, *get_feature_layout(network))


def build_memory_features(network: keras.Model, precision: str) -> InMemoryFeatures:
    """Return an in-memory source of the same features as `build_feature_cache`."""
    encode, _ = _get_shared_encode_function(network, precision)
    return InMemoryFeatures(encode, *get_feature_layout(network))


def build_encode_function(network: keras.Model, precision: str) -> EncodeFunction:
    """Return a function from one uint8 image to the float16 features of `network`'s encoder.

    It compiles on its first call, so a run whose features are all cached never compiles it.
    """
    lock, get_compiled_encoder = Lock(), cache(partial(_compile_encoder, network, precision))

    def encode_image(image: np.ndarray) -> np.ndarray:
        with lock:
            run_encoder = get_compiled_encoder()
        return ops.convert_to_numpy(run_encoder(image[None]))[0]

    return encode_image


def has_shared_encoder(networks: Sequence[keras.Model]) -> bool:
    """Return whether all `networks` have identical encoders, and hence identical features."""
    if any(network.name != networks[0].name for network in networks):
        return False
    return len(networks) == 1 or len(set(map(_compute_encoder_digest, networks))) == 1


def _get_shared_encode_function(network: keras.Model, precision: str) -> tuple[EncodeFunction, str]:
    digest = _compute_encoder_digest(network, precision)
    if digest not in _encoder_cache:
        _encoder_cache.clear()
        _encoder_cache[digest] = build_encode_function(network, precision)
    return _encoder_cache[digest], digest


def _compute_encoder_digest(network: keras.Model, precision: str = "") -> str:
    encoder = extract_encoder(network)
    digest = hashlib.sha256(f"{precision} {encoder.output.shape[-1]}".encode())
    for weight in encoder.get_weights():
        digest.update(np.ascontiguousarray(weight).data)
    return digest.hexdigest()


def _compile_encoder(network: keras.Model, precision: str) -> Callable[..., Any]:
    layer_replacements = get_inference_layers(get_device().is_gpu)
    encoder = optimize_for_inference(extract_encoder(network), precision, layer_replacements)
    return compile_layer(Float16Encoder(encoder))


class Float16Encoder(keras.Layer):
    """Casts an encoder's features to float16, so that cached and computed features are equal."""

    def __init__(self, encoder: keras.Model) -> None:
        super().__init__(dtype="float32")
        self.encoder = encoder
        self.built = True

    def call(self, images: Tensor) -> Tensor:
        return ops.cast(self.encoder(ops.cast(images, "float32")), "float16")
