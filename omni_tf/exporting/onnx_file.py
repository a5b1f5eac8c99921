"""Writing ONNX. The network is converted separately, so that only it is quantized."""

import copy
import gc
import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx
import tensorflow as tf
import tf2onnx
from onnxruntime import quantization
from tf2onnx.graph import Node
from tf2onnx.handler import tf_op

from omni_tf.config import Size
from omni_tf.exporting.graph import ServingModule
from omni_tf.runtime.backend import Tensor
from omni_tf.tasks.codec import Codec, Network

OPSET = 18
PLACEHOLDER_OP = "PyFunc"  # marks where the network is inserted


@tf_op("Erfc")
class _Erfc:
    """tf2onnx has no rule for the complementary error function, which is in GELU."""

    @classmethod
    def version_9(cls, graph: Any, node: Any, **_: object) -> None:
        one = graph.make_const(f"{node.name}_one", np.ones((), np.float32))
        erf = graph.make_node("Erf", node.input)
        node.type = "Sub"
        graph.replace_inputs(node, [one.output[0], erf.output[0]])


_update_proto = Node.update_proto


def _update_and_compact_proto(node: Any, *args: Any, **kwargs: Any) -> None:
    """A protobuf message keeps the memory of overwritten attributes until it is itself freed."""
    _update_proto(node, *args, **kwargs)
    node._op = copy.deepcopy(node._op)


def _convert_function(function: Any, signature: Sequence[Any], **options: Any) -> onnx.ModelProto:
    """Convert without retaining copies of all weights for each of tf2onnx's optimizer passes.

    By default it copies the graph before each pass, so that it can skip a pass that fails. Only a
    second attempt does that, which a custom model may need.
    """
    convert = partial(tf2onnx.convert.from_function, function, signature, OPSET, **options)
    try:
        with (
            patch.dict(os.environ, TF2ONNX_CATCH_ERRORS="false"),
            patch.object(Node, "update_proto", _update_and_compact_proto),
        ):
            return convert()[0]
    except Exception:  # a pass may raise anything
        return convert()[0]
    finally:
        gc.collect()  # the converter's graphs are reference cycles that hold the weights


def convert_network(network: Network, input_size: Size) -> onnx.ModelProto:
    """Return `network` as an ONNX model with channels-first input and output."""
    logging.getLogger("tf2onnx").setLevel(logging.ERROR)

    @tf.function(autograph=False)
    def call_channels_first(pixels: Tensor) -> Tensor:
        return tf.transpose(network(tf.transpose(pixels, (0, 2, 3, 1))), (0, 3, 1, 2))

    signature = [tf.TensorSpec((1, 3, *input_size), name="pixels")]
    converted = _convert_function(call_channels_first, signature)
    _restore_divisions(converted.graph)
    return converted


def _restore_divisions(graph: onnx.GraphProto) -> None:
    """Restore GELU's division, which TensorFlow folds away and runtimes need to fuse it."""
    arguments = {node.input[0] for node in graph.node if node.op_type == "Erf"}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Mul" and node.output[0] in arguments:
            factor, x = sorted(node.input, key=lambda name: name not in constants)
            if factor in constants:
                divisor = np.asarray(1 / onnx.numpy_helper.to_array(constants[factor]))
                graph.initializer.append(onnx.numpy_helper.from_array(divisor, f"{node.name}/by"))
                node.op_type, node.input[:] = "Div", [x, f"{node.name}/by"]


def build_serving_model(network: onnx.ModelProto, codec: Codec) -> onnx.ModelProto:
    """Return the complete export: preprocessing, the converted `network`, and decoding."""
    shape = 1, len(codec.classes), *(side // codec.stride for side in codec.settings.input_size)

    def call_placeholder(pixels: Tensor) -> Tensor:
        outputs = tf.numpy_function(np.copy, [tf.transpose(pixels, (0, 3, 1, 2))], tf.float32)
        outputs.set_shape(shape)
        return tf.transpose(outputs, (0, 2, 3, 1))

    module = ServingModule(call_placeholder, codec, None)
    handlers: dict[str, Any] = {PLACEHOLDER_OP: (lambda *_: None, [])}
    model = _convert_function(module.serve, module.signature, custom_op_handlers=handlers)
    subgraph = onnx.compose.add_prefix_graph(network.graph, "network/")
    graph, index = next(_find_placeholders(model.graph))
    nodes = list(graph.node)
    (source,), (target,) = nodes[index].input, nodes[index].output
    nodes[index : index + 1] = [
        onnx.helper.make_node("Identity", [source], [subgraph.input[0].name]),
        *subgraph.node,
        onnx.helper.make_node("Identity", [subgraph.output[0].name], [target]),
    ]
    graph.ClearField("node")
    graph.node.extend(nodes)
    graph.initializer.extend(subgraph.initializer)
    model.ClearField("opset_import")
    model.opset_import.append(onnx.helper.make_opsetid("", OPSET))
    return model


def _find_placeholders(graph: onnx.GraphProto) -> Iterator[tuple[onnx.GraphProto, int]]:
    """Yield each placeholder's graph and node index. With tiles, the graph is a loop body."""
    for index, node in enumerate(graph.node):
        if node.op_type == PLACEHOLDER_OP:
            yield graph, index
        for attribute in node.attribute:
            yield from _find_placeholders(attribute.g)


class _CalibrationReader:
    """Supplies the inputs for ONNX Runtime's calibration, one at a time."""

    def __init__(self, images: Sequence[np.ndarray]) -> None:
        self.inputs = ({"pixels": image.transpose(2, 0, 1)[None].astype("f")} for image in images)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.inputs, None)


def quantize_network(network: onnx.ModelProto, images: Sequence[np.ndarray]) -> onnx.ModelProto:
    """Return the network in int8.

    Convolutions are calibrated statically on `images`. A transformer's matrix products are
    quantized dynamically, since a few of its tokens have far larger activations than the rest.
    """
    # Without VNNI, a CPU's accumulators overflow with full-range 8-bit weights.
    weight_options = {"per_channel": True, "reduce_range": True}
    with tempfile.TemporaryDirectory() as directory:
        onnx.save(network, file := Path(directory, "network.onnx"))
        if any(node.op_type == "Gemm" for node in network.graph.node):
            quantization.quantize_dynamic(file, file, ["MatMul"], **weight_options)
        else:
            quantization.quantize_static(
                file,
                file,
                _CalibrationReader(images),
                op_types_to_quantize=["Conv", "Relu"],
                activation_type=quantization.QuantType.QUInt8,
                **weight_options,
            )
        return onnx.load(file)
