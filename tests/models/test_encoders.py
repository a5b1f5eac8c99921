"""The encoder protocol: the built-in encoders satisfy it, and heads assume nothing beyond it."""

from dataclasses import dataclass

import keras
import numpy as np
import pytest
from helpers import load_split, make_settings
from keras import layers
from model_helpers import IMAGES

from omni_tf.config.settings import BACKBONES, PRETRAINED_PREFIX, StudentSettings
from omni_tf.models.blocks import apply_conv
from omni_tf.models.encoders.catalog import build_encoder
from omni_tf.models.encoders.dinov2 import VisionTransformer
from omni_tf.models.encoders.resnet import ResNet
from omni_tf.models.feature_extraction import build_feature_cache, build_memory_features
from omni_tf.models.heads import build_transformer_network, get_feature_layout
from omni_tf.tasks.catalog import build_codec
from omni_tf.tasks.segmentation.store import MaskStore
from omni_tf.training.feature_batches import CropBatches, EncodedValidation
from omni_tf.training.objective import build_objective


@dataclass(frozen=True)
class PoolingEncoder:
    """An encoder of three linear projections of each patch's mean color."""

    patch_size: int = 8
    channels = (4, 5, 6)
    feature_layers = tuple(f"{PRETRAINED_PREFIX}projection{index}" for index in range(3))

    def extract_features(self, images):
        pooled = layers.AveragePooling2D(self.patch_size, name="patch_means")(images)
        pairs = zip(self.channels, self.feature_layers, strict=True)
        return [apply_conv(pooled, channels, 1, name) for channels, name in pairs]

    def to_tensor_name(self, path):
        return path


@pytest.mark.parametrize(
    "encoder",
    [
        ResNet((1, 2, 1, 1), bottleneck=False, width=2),
        ResNet((1, 1, 1, 1), bottleneck=True, width=2),
        VisionTransformer(width=8, heads=2, depth=6),
        PoolingEncoder(),
    ],
)
def test_an_encoder_declares_its_feature_maps(encoder):
    images = keras.Input((32, 48, 3))
    features = encoder.extract_features(images)
    model = keras.Model(images, features)
    declared = [model.get_layer(name).output for name in encoder.feature_layers]
    assert list(map(id, declared)) == list(map(id, features))
    assert tuple(feature_map.shape[-1] for feature_map in features) == encoder.channels
    assert features[-1].shape[1:3] == (32 // encoder.patch_size, 48 // encoder.patch_size)


@pytest.mark.parametrize("name", BACKBONES)
def test_the_backbone_table_agrees_with_the_encoders(name):
    backbone, encoder = BACKBONES[name], build_encoder(name)
    assert backbone.patch_size == encoder.patch_size
    assert backbone.attention_heads == getattr(encoder, "depth", 0) * getattr(encoder, "heads", 0)


@pytest.mark.parametrize(
    ("head", "channels", "stride"), [("light", 15, 1), ("detail", 15, 1), ("joints", 11, 8)]
)
def test_the_output_stride_of_a_head_is_independent_of_the_patch_size(head, channels, stride):
    network = build_transformer_network(3, PoolingEncoder(), head, filters=8)
    assert get_feature_layout(network) == (channels, 8)
    assert network(IMAGES).shape == (2, 48 // stride, 80 // stride, 3)


def test_an_unsupported_patch_size_is_rejected():
    with pytest.raises(ValueError, match=r"patch_size must be one of .*; got 14"):
        build_transformer_network(3, PoolingEncoder(patch_size=14))


def test_memory_features_equal_cached_features_and_write_no_files(tmp_path, monkeypatch):
    monkeypatch.setenv("OMNI_TF_CACHE", str(tmp_path))
    network = build_transformer_network(3, PoolingEncoder(), filters=8)
    image = np.uint8(IMAGES[0])

    def read_features(source):
        return source.map_features(source.pin_features(image), image.shape[:2], lambda: image)

    in_memory = read_features(build_memory_features(network, "float32"))
    assert in_memory.shape == (6, 10, 15)
    assert not any(tmp_path.iterdir())
    np.testing.assert_array_equal(read_features(build_feature_cache(network, "float32")), in_memory)


def test_a_student_head_learns_on_another_patch_size_and_layer_count(data, tmp_path):
    keras.utils.set_random_seed(0)
    network = build_transformer_network(3, PoolingEncoder(), "detail", filters=16)
    overrides = {"steps": 20, "learning_rate": 0.02, "ema": 0.5, "precision": "float32"}
    settings = make_settings(frozen=True, head="detail", **overrides)
    student = StudentSettings(pseudo_labels="online", threshold=0.7, mix="cut")
    split = load_split(data)
    classes = split.dataset.classes
    store = MaskStore(tmp_path / "store", classes, student)
    pseudo_labeled = [store.attach_labels(sample, None) for sample in split.labeled]

    features = build_memory_features(network, "float32")
    codec = build_codec(classes, settings)
    batches = CropBatches(features, split.labeled, pseudo_labeled, codec, 0, student)
    assert batches(0)["unlabeled"]["features"].shape[1:] == (4, 6, 15)
    objective = build_objective(network, classes, settings, student, seed=0)
    for step in range(settings.steps):
        objective.train_on_batch(batches(step))

    validation_batch = EncodedValidation(features, split.val, settings)(0)
    intersection, union = np.asarray(objective(validation_batch)["score"])
    assert (intersection / union).mean() > 0.7
