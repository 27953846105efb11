"""For each precision, the files that can be made: from the smallest to the most exact."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxport._runner import decoder, network
from onnxport._support import context
from onnxport.errors import InputError
from onnxport.graph.queries import name_of
from onnxport.precision.choices import fp16_choices
from onnxport.precision.float_layers import nodes_of
from onnxport.precision.language import blocks
from onnxport.precision.language.calibration import Rounded, round_layers
from onnxport.precision.language.matrices import Matrix, Quantized, quantize, readers_by_matrix
from onnxport.precision.language.texts import Texts
from onnxport.precision.source import Source
from onnxport.runtimes.onnx_runtime import OnnxRuntime
from onnxport.spec import Array

_ROWS_PER_CALL = 2
_TOKENS_FOR_RANGES = 64


@dataclass(frozen=True)
class Ladder:
    """Step N keeps the first N layers at a higher precision."""

    setting: str
    kept_in: str
    layers: list[str]
    """Those that lose most for their size come first."""
    damages: list[float]
    """For each, an estimate of the divergence that it causes, up to a common factor."""
    convert: Callable[[int], ir.Model]
    out_of_range: frozenset[str] = frozenset()
    positions: frozenset[str] = frozenset()


def int4_ladder(
    source: Source, calls: network.Network, texts: Sequence[Texts], runtime: OnnxRuntime
) -> Ladder:
    """Embeddings and the head always have 8 bits, and so has a layer that cannot be observed."""
    graph, vocabulary = source.model.graph, calls.outputs[0].shape[-1]
    readers = _readers(source)
    layers = {
        matrix: node
        for matrix, (node, *others) in readers.items()
        if not others and node.op_type != "Gather" and node.graph is graph
        if matrix.rows != vocabulary
    }
    if not layers:
        raise InputError(
            "No layer of this model can be calibrated for int4.", "Pass --precision int8."
        )
    feeds = _feeds(calls, texts, max(calls.filled(1), min(_ROWS_PER_CALL, len(texts[0].tokens))))
    narrow = round_layers(source, layers, 4, feeds, runtime)
    wide = {matrix: _in_8_bits(source, matrix) for matrix in readers}
    return _ladder(source, "4 bits", "int8", narrow, layers, wide)


def int8_ladder(source: Source) -> Ladder:
    """At 8 bits the nearest step is near enough, so no text is needed."""
    context.progress("Rounding to 8 bits")
    readers = _readers(source)
    narrow = {matrix: Rounded(_in_8_bits(source, matrix), 1.0) for matrix in readers}
    return _ladder(source, "8 bits", "float32", narrow, {m: n[0] for m, n in readers.items()}, {})


def fp16_ladder(
    source: Source, calls: network.Network, texts: Sequence[Texts], runtime: OnnxRuntime
) -> Ladder:
    starts = [batch.first(_TOKENS_FOR_RANGES) for batch in texts]
    feeds = [
        [feed[t.name] for t in calls.inputs] for feed in _feeds(calls, starts, calls.filled(1))
    ]
    choices = fp16_choices(source, feeds, runtime)
    layers = choices.layers[::-1]
    return Ladder(
        "fp16",
        "float32",
        [layer.name for layer in layers],
        [1.0] * len(layers),
        lambda step: choices.settings[0].convert(nodes_of(layers[:step])),
        choices.out_of_range,
        choices.positions,
    )


def _readers(source: Source) -> dict[Matrix, list[ir.Node]]:
    if not (readers := readers_by_matrix(source.model.graph)):
        raise InputError("The graph has no float32 matrix to quantize.", "Drop --precision.")
    return readers


def _in_8_bits(source: Source, matrix: Matrix) -> Quantized:
    return Quantized.kept_by(source, 8, blocks.nearest(matrix.read(source.model.graph), 8))


def _ladder(
    source: Source,
    bits: str,
    kept_in: str,
    narrow: dict[Matrix, Rounded],
    nodes: dict[Matrix, ir.Node],
    wide: dict[Matrix, Quantized],
) -> Ladder:
    order = sorted(narrow, key=lambda matrix: -narrow[matrix].damage / matrix.size)

    def convert(step: int) -> ir.Model:
        model = source.copy()
        quantize(model, wide | {matrix: narrow[matrix].quantized for matrix in order[step:]})
        return model

    names, damages = [name_of(nodes[m]) for m in order], [narrow[m].damage for m in order]
    return Ladder(f"{bits} in blocks of {blocks.BLOCK}", kept_in, names, damages, convert)


def _feeds(calls: network.Network, texts: Sequence[Texts], rows: int) -> list[dict[str, Array]]:
    """Return inputs that read each text whole, a few rows at a time."""
    cuts = [(t, slice(at, at + rows)) for t in texts for at in range(0, len(t.tokens), rows)]
    feeds = [decoder.first_feed(calls, batch.tokens[cut], batch.mask[cut]) for batch, cut in cuts]
    return [{t.name: network.cast(feed[t.name], t) for t in calls.inputs} for feed in feeds]
