"""The heads on a vision transformer, and splitting a network into its encoder and head."""

import keras
from keras import layers

from omni_tf.config.settings import JOINT_HEAD, SIZE_MULTIPLE, TRANSFORMER_MODEL
from omni_tf.models.blocks import (
    classify,
    conv_norm_relu,
    project_logits,
    randomized,
    standardize,
    upsample_bilinear,
    upsample_transposed,
)
from omni_tf.models.encoders.protocol import Encoder
from omni_tf.models.encoders.transformer import TokenGrid, TransformerBlock
from omni_tf.runtime.backend import Tensor

FEATURE_LAYER = "taps"  # its output, the concatenated feature maps, is the input of the head
PATCH_SIZES = (8, 16)  # divisors of SIZE_MULTIPLE; the heads start at stride 8 or above
JOINT_STRIDE = 8  # of the joint head's heatmaps


def build_transformer_network(
    classes: int, encoder: Encoder, head: str = "light", filters: int = 64
) -> keras.Model:
    """Return `head` on `encoder`, whose feature maps must all have stride `patch_size`."""
    if encoder.patch_size not in PATCH_SIZES:
        raise ValueError(f"patch_size must be one of {PATCH_SIZES}; got {encoder.patch_size}.")
    images = keras.Input((None, None, 3), name="images")
    standardized = standardize(images)
    layer_count = MAX_FEATURE_LAYERS.get(head, len(encoder.feature_layers))
    feature_maps = encoder.extract_features(standardized)[-layer_count:]
    features = layers.Concatenate(name=FEATURE_LAYER)(feature_maps)
    probabilities = HEADS[head](standardized, features, encoder.patch_size, classes, filters)
    return randomized(keras.Model(images, probabilities, name=TRANSFORMER_MODEL))


def apply_light_head(
    images: Tensor, features: Tensor, patch_size: int, classes: int, filters: int
) -> Tensor:
    """Return probabilities classified at stride 4, which suffices for a fine-tuned encoder."""
    x = conv_norm_relu(features, 2 * filters, 1, "fuse")
    x = conv_norm_relu(upsample_bilinear(x, patch_size // 8, "eighth"), filters, 3, "refine_eighth")

    # The tokens describe the content of a patch, and the pixels locate the edges within it.
    detail = conv_norm_relu(images, filters // 4, 3, "detail_half", stride=2)
    detail = conv_norm_relu(detail, filters // 2, 3, "detail_quarter", stride=2)
    x = layers.Concatenate(name="join")([upsample_bilinear(x, 2, "quarter"), detail])
    return classify(conv_norm_relu(x, filters, 3, "refine_quarter"), classes)


def apply_detail_head(
    images: Tensor, features: Tensor, patch_size: int, classes: int, filters: int
) -> Tensor:
    """Return probabilities classified per pixel, which preserves thin and small objects."""
    tokens = conv_norm_relu(features, 2 * filters, 1, "fuse")
    tokens = layers.Add(name="mixed")([tokens, conv_norm_relu(tokens, 2 * filters, 3, "mix")])
    half = conv_norm_relu(images, filters // 4, 3, "detail_half", stride=2)
    quarter = conv_norm_relu(half, filters // 2, 3, "detail_quarter", stride=2)

    x = upsample_transposed(tokens, filters // 2, "eighth")
    x = upsample_bilinear(x, patch_size // 8, "quarter")
    x = layers.Concatenate(name="join_quarter")([x, quarter])
    x = conv_norm_relu(x, filters // 2, 3, "refine_quarter")
    x = conv_norm_relu(x, filters // 2, 3, "refine_quarter_again")
    # Logits directly from the tokens let a head learn many classes in few steps.
    token_logits = project_logits(tokens, classes, "token_logits")
    token_logits = upsample_bilinear(token_logits, patch_size // 4, "token_logits_quarter")
    refined_logits = project_logits(x, classes, "refined_logits")
    coarse = layers.Add(name="quarter_logits")([token_logits, refined_logits])

    x = layers.Add(name="join_half")([upsample_transposed(x, filters // 4, "half"), half])
    x = conv_norm_relu(layers.ReLU(name="join_half_relu")(x), filters // 4, 3, "refine_half")
    coarse = upsample_bilinear(coarse, 4, "coarse")
    logits = layers.Add(name="logits")([coarse, upsample_transposed(x, classes, "head")])
    return layers.Softmax(name="probabilities")(logits)


def apply_joint_head(
    images: Tensor, features: Tensor, patch_size: int, classes: int, filters: int
) -> Tensor:
    """Return heatmaps at JOINT_STRIDE. Attention gives each limb the orientation of the body."""
    token_stride = 2 * JOINT_STRIDE  # the last layer upsamples by 2
    if patch_size < token_stride:
        features = layers.AveragePooling2D(token_stride // patch_size, name="pool")(features)
    width = 3 * filters // 2
    tokens = layers.Reshape((-1, width), name="tokens")(project_logits(features, width, "fuse"))
    tokens = TransformerBlock(4, "zeros", name="attention")(tokens)
    x = conv_norm_relu(TokenGrid(token_stride, name="grid")(tokens, images), width, 3, "refine")
    return layers.Softmax(name="probabilities")(upsample_transposed(x, classes, "head", size=4))


HEADS = {"light": apply_light_head, "detail": apply_detail_head, JOINT_HEAD: apply_joint_head}
MAX_FEATURE_LAYERS = {JOINT_HEAD: 2}  # earlier layers make this head slower and less accurate


def extract_encoder(network: keras.Model) -> keras.Model:
    """Return the submodel from images to features. It shares the weights of `network`."""
    return keras.Model(network.input, network.get_layer(FEATURE_LAYER).output, name="encoder")


def get_feature_layout(network: keras.Model) -> tuple[int, int]:
    """Return the channel count and the patch size of the features of `network`'s encoder."""
    images = keras.KerasTensor((1, SIZE_MULTIPLE, SIZE_MULTIPLE, 3))
    _, rows, _, channels = extract_encoder(network).compute_output_spec(images).shape
    return channels, SIZE_MULTIPLE // rows


def extract_head(network: keras.Model) -> keras.Model:
    """Return the submodel from (images, features) on. It shares the weights of `network`."""
    # keras.Model accepts intermediate tensors as inputs, but `network` could then not be saved.
    boundary_tensors = network.input, network.get_layer(FEATURE_LAYER).output
    inputs = [keras.Input(tensor.shape[1:]) for tensor in boundary_tensors]
    rebuilt = dict(zip(map(id, boundary_tensors), inputs, strict=True))
    producers = {id(layer.output): layer for layer in network.layers}

    def rebuild_tensor(tensor: Tensor) -> Tensor:
        if id(tensor) not in rebuilt:
            layer = producers[id(tensor)]
            layer_inputs = keras.tree.map_structure(rebuild_tensor, layer.input)
            arguments = layer_inputs if isinstance(layer, TokenGrid) else [layer_inputs]
            rebuilt[id(tensor)] = layer(*arguments)
        return rebuilt[id(tensor)]

    return keras.Model(inputs, rebuild_tensor(network.output), name="head")
