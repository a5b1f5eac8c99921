"""Weight files are generated here. tests/reference compares the real ones with PyTorch."""

import logging
import warnings

import huggingface_hub
import keras
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from safetensors.numpy import save_file

from omni_tf.config.settings import BACKBONES, RESNET, VISION_TRANSFORMER, Backbone
from omni_tf.models.blocks import build_cubic_matrix
from omni_tf.models.catalog import build_network, load_pretrained
from omni_tf.models.encoders.dinov2 import PatchTokens
from omni_tf.models.encoders.transformer import TransformerBlock
from omni_tf.runtime.messages import UserError

REPO = "someone/tiny"


def get_resnet_shapes(depths=(1, 1, 1, 1)):
    """Return timm's names and shapes for basic blocks at width 4."""
    shapes = {"fc.weight": (10, 32), "fc.bias": (10,)}

    def add_conv_norm(conv, norm, *shape):
        shapes[f"{conv}.weight"], shapes[f"{norm}.num_batches_tracked"] = shape, ()
        for name_part in "weight", "bias", "running_mean", "running_var":
            shapes[f"{norm}.{name_part}"] = shape[:1]

    add_conv_norm("conv1", "bn1", 4, 3, 7, 7)
    inputs = 4
    for stage, depth in enumerate(depths):
        for block in range(depth):
            name, filters = f"layer{stage + 1}.{block}", 4 << stage
            add_conv_norm(f"{name}.conv1", f"{name}.bn1", filters, inputs, 3, 3)
            add_conv_norm(f"{name}.conv2", f"{name}.bn2", filters, filters, 3, 3)
            if inputs != filters:
                add_conv_norm(f"{name}.downsample.0", f"{name}.downsample.1", filters, inputs, 1, 1)
            inputs = filters
    return shapes


def get_vit_shapes(width=8):
    """Return transformers' names and shapes for one block."""
    shapes = {
        "embeddings.cls_token": (1, 1, width),
        "embeddings.mask_token": (1, width),
        "embeddings.position_embeddings": (1, 1370, width),
    }
    block = "encoder.layer.0"
    shapes |= {f"{block}.layer_scale{number}.lambda1": (width,) for number in (1, 2)}
    attention = "attention.query", "attention.key", "attention.value", "output.dense"
    for layer, shape in {
        "embeddings.patch_embeddings.projection": (width, 3, 14, 14),
        **dict.fromkeys(["layernorm", f"{block}.norm1", f"{block}.norm2"], (width,)),
        **{f"{block}.attention.{name_part}": (width, width) for name_part in attention},
        f"{block}.mlp.fc1": (4 * width, width),
        f"{block}.mlp.fc2": (width, 4 * width),
    }.items():
        shapes |= {f"{layer}.weight": shape, f"{layer}.bias": shape[:1]}
    return shapes


def write_weights(directory, shapes, dtype=np.float32, **replaced):
    rng = np.random.default_rng(0)
    tensors = {
        name: rng.uniform(0.5, 1, shape).astype(dtype) if shape else np.array(7)
        for name, shape in shapes.items()
    }
    directory.mkdir(parents=True, exist_ok=True)
    save_file(tensors | replaced, directory / "model.safetensors")
    return {name: tensor.astype("f") for name, tensor in tensors.items()}


@pytest.fixture(scope="module")
def tiny_models():
    """A network for each model, on a tiny backbone that has the model's name in BACKBONES."""
    encoders = {
        "deeplabv3plus": (RESNET, {"depths": (1, 1, 1, 1), "bottleneck": False, "width": 4}),
        "dinov2": (VISION_TRANSFORMER, {"width": 8, "heads": 2, "depth": 1}),
    }
    with pytest.MonkeyPatch.context() as patch:
        for model, encoder in encoders.items():
            patch.setitem(BACKBONES, model, Backbone(*encoder, REPO, 0))
        yield {model: build_network(model, model, 0, 3) for model in encoders}


@pytest.fixture(autouse=True)
def hub_cache(tmp_path, monkeypatch):
    """An empty hub cache, with the hub in offline mode."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return tmp_path / "hub"


def get_weight_values(network):
    return {weight.path: weight.numpy() for weight in network.weights}


def reset_weights(network):
    network.set_weights([np.zeros(weight.shape) for weight in network.weights])
    return network


@pytest.mark.parametrize(
    ("model", "backbone", "count"),
    [  # the published counts, minus the classifier or the mask token
        ("deeplabv3plus", "resnet18", 11_689_512 - 513_000),
        ("deeplabv3plus", "resnet50", 25_557_032 - 2_049_000),
        ("deeplabv3plus", "resnet101", 44_549_160 - 2_049_000),
        ("dinov2", "small", 22_056_576 - 384),
        ("dinov2", "base", 86_580_480 - 768),
    ],
)
def test_an_encoder_has_the_published_parameter_count(model, backbone, count):
    with keras.StatelessScope(initialize_variables=False):  # shapes without values
        network = build_network(model, backbone, 0, 19)
    encoder = [weight for weight in network.trainable_weights if "encoder_" in weight.path]
    assert sum(np.prod(weight.shape) for weight in encoder) == count
    assert network.compute_output_shape((1, 48, 80, 3))[-1] == 19


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    ("model", "shapes", "path", "name", "layout"),
    [
        ("deeplabv3plus", get_resnet_shapes(), "layer2_0_conv1", "layer2.0.conv1", "oihw->hwio"),
        (
            "dinov2",
            get_vit_shapes(),
            "block0/key",
            "encoder.layer.0.attention.attention.key",
            "oi->io",
        ),
    ],
)
def test_a_weight_file_loads_into_the_encoder_only(
    tiny_models, tmp_path, model, shapes, path, name, layout, dtype
):
    tensors = write_weights(tmp_path, shapes, dtype)
    weights_path = tmp_path if dtype is np.float32 else tmp_path / "model.safetensors"
    load_pretrained(reset_weights(tiny_models[model]), model, weights_path)
    loaded = get_weight_values(tiny_models[model])
    assert all((value != 0).mean() == ("encoder_" in path) for path, value in loaded.items())
    expected = np.einsum(layout, tensors[f"{name}.weight"])
    np.testing.assert_array_equal(loaded[f"encoder_{path}/kernel"], expected)


def write_truncated_weights(directory):
    write_weights(directory, get_resnet_shapes())
    file = directory / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])


def make_bias_writer(value):
    return lambda directory: write_weights(
        directory, get_resnet_shapes(), **{"layer4.0.bn2.bias": value}
    )


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (lambda directory: None, "model.safetensors does not exist"),
        (
            lambda directory: (directory / "model.safetensors").write_text("<html>"),
            "not a safetensors",
        ),
        (write_truncated_weights, "is damaged"),
        (
            lambda directory: write_weights(directory, get_vit_shapes()),
            "another network: it lacks bn1.bias",
        ),
        (
            lambda directory: write_weights(directory, get_resnet_shapes((1, 1, 2, 1))),
            "also has layer3.1",
        ),
        (make_bias_writer(np.ones(33, "f")), r"bn2.bias has shape \(33,\), expected \(32,\)"),
        (make_bias_writer(np.full(32, np.nan, "f")), "bn2.bias contains NaN"),
        (make_bias_writer(np.ones(32, np.int8)), "is quantized"),
    ],
)
def test_an_invalid_file_is_rejected_and_changes_nothing(tiny_models, tmp_path, prepare, message):
    prepare(tmp_path)
    network = reset_weights(tiny_models["deeplabv3plus"])
    with pytest.raises(UserError, match=message) as caught:
        load_pretrained(network, "deeplabv3plus", tmp_path)
    assert all(text in str(caught.value) for text in (str(tmp_path), REPO, "--weights DIR"))
    assert not any(value.any() for value in get_weight_values(network).values())


def test_with_no_network_and_no_cache_the_error_includes_a_hint(tiny_models, capfd):
    with pytest.raises(UserError, match=f"{REPO} are not cached.*model.safetensors.*--weights DIR"):
        load_pretrained(tiny_models["dinov2"], "dinov2", None)
    assert capfd.readouterr() == ("", "")


def test_cached_weights_need_no_network(tiny_models, hub_cache):
    repo = hub_cache / "models--someone--tiny"
    snapshot = repo / "snapshots" / ("0" * 40)
    tensors = write_weights(snapshot, get_vit_shapes())
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(snapshot.name)
    load_pretrained(reset_weights(tiny_models["dinov2"]), "dinov2", None)
    loaded = get_weight_values(tiny_models["dinov2"])["encoder_norm/gamma"]
    np.testing.assert_array_equal(loaded, tensors["layernorm.weight"])

    (snapshot / "model.safetensors").write_bytes(b"")
    with pytest.raises(UserError, match=f"is damaged.*Delete it to fetch {REPO} again"):
        load_pretrained(tiny_models["dinov2"], "dinov2", None)


def test_a_download_logs_no_warnings(tiny_models, tmp_path, monkeypatch, recwarn, caplog):
    def download_fake_weights(repo, file, revision):
        assert repo == REPO
        logging.getLogger("huggingface_hub.utils").warning("Please set a token.")
        warnings.warn("No symbolic links here.", stacklevel=1)
        write_weights(tmp_path, get_vit_shapes())
        return str(tmp_path / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_fake_weights)
    load_pretrained(reset_weights(tiny_models["dinov2"]), "dinov2", None)
    assert not recwarn.list
    assert not caplog.records
    assert get_weight_values(tiny_models["dinov2"])["encoder_norm/gamma"].all()


def test_cubic_interpolation_has_the_weights_of_pytorch():
    np.testing.assert_allclose(build_cubic_matrix(5, 5), np.eye(5), atol=1e-6)
    # Halfway between samples they are (-3, 19, 19, -3) / 32, and the edge sums the taps past it.
    expected = [[16, 19, -3, 0, 0, 0], [0, -3, 19, 19, -3, 0], [0, 0, 0, -3, 19, 16]]
    np.testing.assert_allclose(32 * build_cubic_matrix(6, 3), expected, atol=1e-5)


def test_patches_of_16_pixels_equal_patches_of_14_in_the_resized_image():
    images = np.random.default_rng(0).normal(size=(2, 48, 80, 3)).astype("f")
    layer = PatchTokens(4)
    tokens = layer(images) - layer(0 * images)  # without bias and positions
    expected = tf.nn.conv2d(tf.image.resize(images, (42, 70)), layer.kernel, 14, "VALID")
    np.testing.assert_allclose(tokens[:, 1:], tf.reshape(expected, (2, 15, 4)), atol=1e-4)


def test_a_float16_block_preserves_tokens_beyond_the_float16_range():
    tokens = np.random.default_rng(0).normal(0, 1e5, (1, 5, 8)).astype("f")
    full, half = TransformerBlock(2), TransformerBlock(2, dtype="mixed_float16")
    expected = full(tokens)
    half.build(tokens.shape)
    half.set_weights(full.get_weights())
    np.testing.assert_allclose(half(tokens), expected, atol=0.1)


def test_a_bfloat16_block_distinguishes_large_attention_logits():
    tokens = np.random.default_rng(0).normal(size=(1, 9, 8)).astype("f")
    full, half = TransformerBlock(2), TransformerBlock(2, dtype="mixed_bfloat16")
    for block in full, half:
        block.build(tokens.shape)
    # Every logit gains 512, which the softmax cancels, through a channel that is otherwise unused.
    unused = np.arange(8) % 4 == 0
    for layer in full.query, full.key:
        layer.set_weights([layer.kernel.numpy() * ~unused, 32.0 * unused])
    half.set_weights(full.get_weights())
    np.testing.assert_allclose(half(tokens), full(tokens), atol=0.1)


def test_the_pyramid_loads_a_resnet_without_its_last_stage(tiny_models, tmp_path):
    tensors = write_weights(tmp_path, get_resnet_shapes())
    network = build_network("pyramid", "deeplabv3plus", 0, 3)
    load_pretrained(network, "deeplabv3plus", tmp_path)
    gamma = network.get_layer("encoder_layer3_0_bn2").gamma
    np.testing.assert_array_equal(gamma, tensors["layer3.0.bn2.weight"])
    assert not any("layer4" in weight.path for weight in network.weights)
