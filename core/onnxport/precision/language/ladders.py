"""For each precision, the files that can be made: from the smallest to the most exact."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import onnx_ir as ir

from onnxport._runner import network
from onnxport._support import context
from onnxport.errors import InputError
from onnxport.graph.queries import name_of
from onnxport.precision.choices import fp16_choices
from onnxport.precision.float_layers import nodes_of
from onnxport.precision.language import blocks
from onnxport.precision.language.calibration import round_layers
from onnxport.precision.language.matrices import Matrix, Quantized, quantize, readers_by_matrix
from onnxport.precision.language.texts import Texts
from onnxport.precision.source import Source
from onnxport.runtimes.onnx_runtime import OnnxRuntime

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
    first_step: int = 0
    """Where the search starts."""


def int4_ladder(
    source: Source, calls: network.Network, texts: Sequence[Texts], runtime: OnnxRuntime
) -> Ladder:
    """The first layer is the embedding with the head, and whatever else cannot be observed.

    Those are rounded without calibration, so they keep 8 bits unless the gate has room to spare.
    """
    graph, vocabulary = source.model.graph, calls.outputs[0].shape[-1]
    readers = _readers(source)
    layers = {
        matrix: node
        for matrix, (node, *others) in readers.items()
        if not others and node.op_type != "Gather" and node.graph is graph
        if matrix.rows != vocabulary
    }
    rows = calls.filled(min(_ROWS_PER_CALL, len(texts[0].tokens)))
    feeds = [feed for batch in texts for feed in batch.feeds(calls, rows)]
    rounded = round_layers(source, layers, 4, feeds, runtime) if layers else {}
    order = sorted(layers, key=lambda matrix: -rounded[matrix].damage / matrix.size)
    rest, damages = [m for m in readers if m not in layers], [rounded[m].damage for m in order]
    nearest = cache(partial(_nearest, source))

    def convert(step: int) -> ir.Model:
        kept = {*rest, *order[: step - 1]} if step else set()
        narrow = {
            m: rounded[m].quantized if m in layers else nearest(m, 4)
            for m in readers
            if m not in kept
        }
        quantize(model := source.copy(), {m: narrow.get(m) or nearest(m, 8) for m in readers})
        return model

    names = ["embedding and head", *(name_of(layers[matrix]) for matrix in order)]
    return Ladder(_label(4), "int8", names, [sum(damages) or 1, *damages], convert, first_step=1)


def int8_ladder(source: Source) -> Ladder:
    """At 8 bits the nearest step is near enough, so no text is needed."""
    context.progress("Rounding to 8 bits")
    readers = _readers(source)
    order = sorted(readers, key=lambda matrix: matrix.size)
    rounded = {matrix: _nearest(source, matrix, 8) for matrix in order}

    def convert(step: int) -> ir.Model:
        quantize(model := source.copy(), {matrix: rounded[matrix] for matrix in order[step:]})
        return model

    names = [name_of(readers[matrix][0]) for matrix in order]
    return Ladder(_label(8), "float32", names, [1.0] * len(names), convert)


def fp16_ladder(
    source: Source, calls: network.Network, texts: Sequence[Texts], runtime: OnnxRuntime
) -> Ladder:
    starts = [batch.first(_TOKENS_FOR_RANGES) for batch in texts]
    feeds = [list(feed.values()) for t in starts for feed in t.feeds(calls, calls.filled(1))]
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


def _nearest(source: Source, matrix: Matrix, bits: int) -> Quantized:
    return Quantized.kept_by(source, bits, blocks.nearest(matrix.read(source.model.graph), bits))


def _label(bits: int) -> str:
    return f"{bits} bits in blocks of {blocks.BLOCK}"
