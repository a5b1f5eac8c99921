"""Finished models applied to a stream of samples, in batches of one shape."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import batched, chain, groupby, pairwise
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from omni_tf.config.resolution.sizes import choose_prediction_batch_size
from omni_tf.config.settings import Views
from omni_tf.datasets.classes import ClassTable
from omni_tf.datasets.decoding.images import Resolution
from omni_tf.datasets.samples import Prediction, PseudoLabel, Sample
from omni_tf.datasets.tiles import Tile, compute_tiles
from omni_tf.inference.ensemble import Ensemble, sample_view_parameters
from omni_tf.models.catalog import load_network
from omni_tf.models.feature_extraction import (
    ENCODER_THREADS,
    EncodeFunction,
    build_encode_function,
    build_feature_cache,
    has_shared_encoder,
)
from omni_tf.models.heads import extract_head
from omni_tf.models.optimized.rewrites import get_inference_layers, optimize_for_inference
from omni_tf.runtime.backend import (
    OutOfMemoryError,
    compile_layer,
    get_device,
    translate_oom_errors,
    wait_for_outputs,
)
from omni_tf.runtime.files import derive_seed
from omni_tf.runtime.logs import logger
from omni_tf.runtime.messages import UserError
from omni_tf.runtime.parallel import map_in_threads
from omni_tf.storage import ModelDirectory
from omni_tf.tasks.catalog import build_codec
from omni_tf.tasks.codec import Codec, TileResult
from omni_tf.training.batches import load_padded_images

# No batch spans two groups of this many samples, so that labeling can resume at any group.
GROUP_SIZE = 64


class IndexedTile(NamedTuple):
    sample_index: int  # in the stream
    sample: Sample
    tile: Tile


class Predictor:
    """Averages networks over views, tile by tile, and assembles predictions or pseudo-labels."""

    min_area = 0  # smaller objects are dropped from predictions, but not from pseudo-labels

    def __init__(
        self,
        networks: Sequence[keras.Model],
        codec: Codec,
        batch_size: int | None = None,
        precision: str = "float32",
        caches_features: bool = False,
    ) -> None:
        """`networks` are unoptimized base models. `batch_size` counts images or tiles, not views.

        `caches_features` stores a frozen encoder's features, for images that other models read too.
        """
        self.codec, self.settings, self.batch_size = codec, codec.settings, batch_size
        self._assembler = codec.assembler_class(codec.classes, self.settings.input_size)
        self.resolution = Resolution.from_settings(self.settings)
        self.base_models, self.precision = networks, precision
        self.caches_features = caches_features
        self._compiled_ensembles: dict[tuple[Views, str | None], Callable[..., Any]] = {}
        self._reduced_batch_sizes: dict[Views, int] = {}  # after an out-of-memory error

    @cached_property
    def networks(self) -> list[keras.Model]:
        return [self._optimize_network(network) for network in self.base_models]

    @cached_property
    def _heads(self) -> list[keras.Model]:
        """The networks' heads if they share a frozen encoder, and otherwise an empty list."""
        if not (self.settings.frozen and has_shared_encoder(self.base_models)):
            return []
        return [self._optimize_network(extract_head(network)) for network in self.base_models]

    @cached_property
    def _encode(self) -> EncodeFunction:
        if self.caches_features:
            return build_feature_cache(self.base_models[0], self.precision).get_features
        return build_encode_function(self.base_models[0], self.precision)

    def _optimize_network(self, base_model: keras.Model) -> keras.Model:
        layer_replacements = get_inference_layers(get_device().is_gpu)
        return optimize_for_inference(base_model, self.precision, layer_replacements)

    def predict_pseudo_labels(
        self, samples: Iterable[Sample], views: Views, soft: bool = False
    ) -> Iterator[PseudoLabel]:
        decoding = "soft" if soft else "hard"
        for sample, results in self._iter_sample_results(samples, views, decoding):
            yield self._assembler.build_pseudo_label(sample, results, soft)

    def iter_predictions(
        self, samples: Iterable[Sample], views: Views, confidence: bool = False
    ) -> Iterator[Prediction]:
        for sample, results in self._iter_sample_results(samples, views, self._assembler.DECODING):
            yield self._assembler.build_prediction(sample, results, confidence, self.min_area)

    def limit_batch_size(self, image_count: int, views: Views) -> None:
        """Limit the batch size to `image_count`, so that a batch is not mostly padding."""
        if not self.settings.crop:
            self.batch_size = min(self._get_batch_size(views), image_count)

    def _get_batch_size(self, views: Views) -> int:
        if batch_size := self._reduced_batch_sizes.get(views) or self.batch_size:
            return batch_size
        class_count, network_count = len(self.codec.classes), len(self.base_models)
        max_batch_size = choose_prediction_batch_size(
            self.settings, views, class_count, network_count, self.precision, get_device()
        )
        return min(GROUP_SIZE, max_batch_size)

    def _iter_sample_results(
        self, samples: Iterable[Sample], views: Views, decoding: str | None
    ) -> Iterator[tuple[Sample, Iterator[TileResult]]]:
        """Yield each sample at the working resolution, with the results of its tiles.

        With `decoding` the outputs are NumPy arrays; otherwise they stay on the device.
        """
        results = self._run_with_oom_fallback(samples, views, decoding)
        for _, group in groupby(results, key=lambda pair: pair[0].sample_index):
            pairs = iter(group)
            indexed_tile, result = next(pairs)
            yield indexed_tile.sample, chain([result], (next_result for _, next_result in pairs))

    def _run_with_oom_fallback(
        self, samples: Iterable[Sample], views: Views, decoding: str | None
    ) -> Iterator[tuple[IndexedTile, TileResult]]:
        """Yield each tile once, halving the batch size whenever the device runs out of memory."""
        pending_tiles: deque[IndexedTile] = deque()

        def iter_tiles() -> Iterator[IndexedTile]:
            resized = map_in_threads(lambda s: s.with_resolution(self.resolution), samples)
            for sample_index, sample in enumerate(resized):
                for tile in compute_tiles(sample.working_size, self.settings.input_size):
                    pending_tiles.append(IndexedTile(sample_index, sample, tile))
                    yield pending_tiles[-1]

        new_tiles = iter_tiles()
        while True:
            batch_size = self._get_batch_size(views)
            indexed_tiles = chain(list(pending_tiles), new_tiles)
            try:
                with translate_oom_errors(self._format_memory_hint(batch_size, views)):
                    for result in self._iter_results(indexed_tiles, batch_size, views, decoding):
                        yield pending_tiles.popleft(), result
                return
            except OutOfMemoryError as error:
                # A MemoryError on the host may have closed `samples`, so a retry would lose some.
                if batch_size == 1 or isinstance(error.__cause__, MemoryError):
                    raise
            self._reduced_batch_sizes[views] = batch_size // 2
            logger.warning(
                f"The device ran out of memory; continuing with batch_size={batch_size // 2}."
            )

    def _iter_results(
        self,
        indexed_tiles: Iterable[IndexedTile],
        batch_size: int,
        views: Views,
        decoding: str | None,
    ) -> Iterator[TileResult]:
        heads_only = views == Views() and bool(self._heads)
        if (views, decoding) not in self._compiled_ensembles:
            networks = self._heads if heads_only else self.networks
            ensemble = Ensemble(networks, self.codec, views, decoding)
            self._compiled_ensembles[views, decoding] = compile_layer(ensemble)
        predict = self._compiled_ensembles[views, decoding]
        encode = self._encode if heads_only else None

        def prepare_batch(batch: list[IndexedTile]) -> tuple[list[IndexedTile], tuple[Any, ...]]:
            inputs = self._build_inputs(batch, batch_size, views)
            if encode:
                features = np.stack([encode(image) for image in inputs[0][: len(batch)]])
                inputs += (np.resize(features, (batch_size, *features.shape[1:])),)
            return batch, inputs

        batches = self._iter_batches(indexed_tiles, batch_size)
        prepared_batches = (
            map_in_threads(prepare_batch, batches, ENCODER_THREADS)
            if encode
            else map(prepare_batch, batches)
        )
        calls = ((batch, predict(*inputs)) for batch, inputs in prepared_batches)
        # The device works on the next batch while this one is fetched and used.
        sentinel: tuple[list[IndexedTile], dict[str, Any]] = [], {}
        for (batch, outputs), _ in pairwise(chain(calls, [sentinel])):
            outputs = wait_for_outputs(outputs)
            if decoding:
                outputs = {key: ops.convert_to_numpy(v) for key, v in outputs.items()}
            for index, indexed_tile in enumerate(batch):
                yield TileResult(indexed_tile.tile, outputs, index)

    @staticmethod
    def _iter_batches(
        indexed_tiles: Iterable[IndexedTile], batch_size: int
    ) -> Iterator[list[IndexedTile]]:
        for _, group in groupby(indexed_tiles, key=lambda tile: tile.sample_index // GROUP_SIZE):
            yield from map(list, batched(group, batch_size))

    def _build_inputs(
        self, batch: Sequence[IndexedTile], batch_size: int, views: Views
    ) -> tuple[np.ndarray, ...]:
        input_size = self.settings.input_size
        regions = [
            (sample, (row_span.source, column_span.source))
            for _, sample, (row_span, column_span) in batch
        ]
        valid_mask = np.zeros((batch_size, *input_size), bool)
        flips = np.zeros((batch_size, views.count), bool)
        color_factors = np.ones((batch_size, views.count, 4), np.float32)
        for index, (_, sample, (row_span, column_span)) in enumerate(batch):
            valid_mask[index, row_span.relative_core, column_span.relative_core] = True
            # An image's views depend on its content alone, not on its index in the stream.
            seed = derive_seed(sample.digest)
            flips[index], color_factors[index] = sample_view_parameters(views, seed)
        return load_padded_images(regions, batch_size, input_size), flips, color_factors, valid_mask

    def _format_memory_hint(self, batch_size: int, views: Views) -> str:
        # Above batch_size=1, fewer views or pixels would only raise the default batch size.
        if batch_size > 1:
            batch_hint = f"--batch-size {batch_size // 2} (evaluate, predict)"
            return f"Try {batch_hint}, or smaller image files."
        height, width = self.settings.input_size
        views_hint = f"--views {views.count // 2}, or " if views.count > 1 else ""
        return (
            f"It failed at batch_size=1, input_size={height}x{width}. "
            f"Try {views_hint}a model with a smaller --size or --crop."
        )


def build_predictor(
    models: Sequence[ModelDirectory],
    classes: ClassTable,
    batch_size: int | None = None,
    precision: str = "float32",
    caches_features: bool = True,
    networks: Sequence[keras.Model] = (),
    min_area: int | None = None,
) -> Predictor:
    """Return a predictor that averages the probabilities of these models.

    Their `networks` are loaded from disk unless they are provided.
    """
    require_same_resolution(models)
    networks = networks or [load_network(model.file) for model in models]
    codec = build_codec(classes, models[0].spec.settings)
    predictor = Predictor(networks, codec, batch_size, precision, caches_features)
    predictor.min_area = min(model.min_area for model in models) if min_area is None else min_area
    return predictor


def require_same_resolution(models: Sequence[ModelDirectory]) -> None:
    sizes = {model.name: (model.spec.settings.size, model.spec.settings.crop) for model in models}
    if len(set(sizes.values())) > 1:
        raise UserError(
            f"Models that are averaged need the same --size and --crop; they have {sizes}."
        )
