"""Writing each export format, and opening the result in that format's runtime."""

import json
import shutil
import tempfile
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from omni_tf.config import Size
from omni_tf.exporting.graph import ServingModule
from omni_tf.inference.exported_predictor import (
    METADATA_KEY,
    Runner,
    build_runner,
    create_onnx_session,
)
from omni_tf.models.optimized.cpu_layers import PORTABLE_LAYERS
from omni_tf.models.optimized.rewrites import optimize_for_inference
from omni_tf.tasks.codec import Codec


class ExportFormat:
    """Writes one model. Each subclass is a format."""

    supports_dynamic_size: ClassVar[bool] = True

    def __init__(
        self, base_model: keras.Model, codec: Codec, size: Size | None, metadata: dict[str, Any]
    ) -> None:
        self.network = optimize_for_inference(base_model, "float32", PORTABLE_LAYERS)
        self.codec, self.size, self.metadata = codec, size, metadata

    def write(self, path: Path, calibration: Sequence[np.ndarray] = ()) -> None:
        """Write the model in float32, or in int8 if there are `calibration` images."""
        raise NotImplementedError

    @staticmethod
    def open(path: Path) -> Runner:
        raise NotImplementedError


class SavedModel(ExportFormat):
    """Uses a temporary directory, since TensorFlow rejects paths that are not UTF-8."""

    def write(self, path: Path, calibration: Sequence[np.ndarray] = ()) -> None:
        model = ServingModule(self.network, self.codec, None)
        with tempfile.TemporaryDirectory() as directory:
            export_directory = f"{directory}/model"
            tf.saved_model.save(model, export_directory, model.serve.get_concrete_function())
            shutil.move(export_directory, path)

    @staticmethod
    def open(path: Path) -> Runner:
        with tempfile.TemporaryDirectory() as directory:
            loaded = tf.saved_model.load(shutil.copytree(path, f"{directory}/model"))
        return lambda image: {key: value.numpy() for key, value in loaded.serve(image).items()}


class Onnx(ExportFormat):
    @cached_property
    def _onnx_network(self) -> Any:
        from omni_tf.exporting.onnx_file import convert_network

        return convert_network(self.network, self.codec.settings.input_size)

    def write(self, path: Path, calibration: Sequence[np.ndarray] = ()) -> None:
        from omni_tf.exporting.onnx_file import build_serving_model, quantize_network

        network = self._onnx_network
        if calibration:
            network = quantize_network(network, calibration)
        model = build_serving_model(network, self.codec)
        model.metadata_props.add(key=METADATA_KEY, value=json.dumps(self.metadata))
        path.write_bytes(model.SerializeToString())

    @staticmethod
    def open(path: Path) -> Runner:
        return build_runner(create_onnx_session(path))


class LiteRT(ExportFormat):
    supports_dynamic_size = False

    def write(self, path: Path, calibration: Sequence[np.ndarray] = ()) -> None:
        model = ServingModule(self.network, self.codec, self.size)
        functions = [model.serve.get_concrete_function()]
        converter = tf.lite.TFLiteConverter.from_concrete_functions(functions, model)
        # Dynamic-range quantization, since static calibration would quantize the resizing too.
        if calibration:
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
        path.write_bytes(converter.convert())

    @staticmethod
    def open(path: Path) -> Runner:
        from ai_edge_litert.interpreter import Interpreter

        runner = Interpreter(model_content=path.read_bytes()).get_signature_runner()
        return lambda image: runner(image=image)


FORMATS: dict[str, type[ExportFormat]] = {"savedmodel": SavedModel, "onnx": Onnx, "litert": LiteRT}
