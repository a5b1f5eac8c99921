"""The interface between the pretrained encoders and the networks built on them."""

from typing import Protocol

from omni_tf.runtime.backend import Tensor


class Encoder(Protocol):
    """Builds the layers of a pretrained encoder.

    The path of each pretrained variable must contain `config.settings.PRETRAINED_PREFIX`.
    """

    @property
    def patch_size(self) -> int:
        """The side, in input pixels, of one cell of the last feature map."""

    @property
    def feature_layers(self) -> tuple[str, ...]:
        """The names of the layers that output the feature maps, from shallow to deep."""

    @property
    def channels(self) -> tuple[int, ...]:
        """The channel count of each feature map."""

    def extract_features(self, images: Tensor, /) -> list[Tensor]:
        """Return the outputs of `feature_layers` for standardized `images`.

        Their shapes must be static whenever the shape of `images` is.
        """

    def to_tensor_name(self, path: str, /) -> str:
        """Return the weight file's name for the variable at `path`, which excludes the prefix."""
