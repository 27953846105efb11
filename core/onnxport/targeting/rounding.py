"""Finds the sizes at which a target rounds otherwise than ONNX Runtime.

A runtime may lack float64, or multiply by a reciprocal where the graph divides. Behind a rounding
that moves a pixel, but only at scattered sizes. So the graph's arithmetic on sizes, and each Resize
that rounds, run alone on the target at every size. What they find are suspects, for probes to try.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from onnxport.graph import editing, store
from onnxport.graph.packing import ModelFile
from onnxport.graph.queries import ancestors, name_of, opset_of, reads_values
from onnxport.runtimes.protocol import CannotLoad, InferenceFailed, Runtime, active
from onnxport.size_analysis import arithmetic, resizes
from onnxport.size_analysis.resizes import AxisTrial, Resize
from onnxport.size_analysis.rounding import EVALUATIONS_PER_SWEEP
from onnxport.size_analysis.space import SizeSpace
from onnxport.size_analysis.walker import UNKNOWN, Evaluator, Tensors, Walker
from onnxport.spec import Array, Sizes

_COMBINATIONS = 256


@dataclass
class _Piece:
    """A few nodes, and each distinct input that the sizes give them."""

    model: onnx.ModelProto
    cases: dict[object, tuple[Sizes, list[Array], list[Array]]] = field(default_factory=dict)
    """Each with the first sizes that lead to it, its inputs and its right outputs."""
    tolerance: float = 0.0


class RoundingSweep:
    """The pieces of a graph that round, each with its right results at every size."""

    def __init__(self, model: ir.Model, space: SizeSpace, python_floats: Collection[float]) -> None:
        self._model, self._pieces = model, dict[object, _Piece]()
        roundings = arithmetic.roundings(model)
        nodes = [node for node in model.graph if resizes.may_round(node)]
        if not (space.axes and (roundings or nodes)):
            return
        evaluator = Evaluator(model)
        walker = Walker(model, [*roundings, *resizes.names_read(nodes)], evaluator)
        tensors = walker.at(space.shapes(space.base))
        self._roundings = [n for n in roundings if tensors.get(n, UNKNOWN).value is not None]
        read = (Resize.read(node, tensors, python_floats) for node in nodes)
        self._resizes = [resize for resize in read if resize and not resize.is_always_exact]
        self._trials: dict[object, AxisTrial] = {}
        if not (self._roundings or self._resizes):
            return
        mixed = itertools.islice(space.combinations(list(space.axes)), _COMBINATIONS)
        for sweep in (*map(space.along, space.axes), mixed):
            limit = evaluator.evaluations + EVALUATIONS_PER_SWEEP
            for sizes in sweep:
                if evaluator.evaluations > limit:
                    break
                self._add_cases(sizes, walker.at(space.shapes(sizes)))

    def suspects(self, target: Runtime, beside: Path) -> list[list[Sizes]] | None:
        """Return for each piece the sizes at which the target computes it wrongly.

        Return None if the target cannot run a piece alone. `beside` is the graph's path, in whose
        folder the pieces are written.
        """
        path = beside.with_stem("piece")
        try:
            return [list(_wrong_sizes(piece, target, path)) for piece in self._pieces.values()]
        except (CannotLoad, InferenceFailed):
            return None

    def _add_cases(self, sizes: Sizes, tensors: Tensors) -> None:
        if self._roundings:
            if "arithmetic" not in self._pieces:
                self._pieces["arithmetic"] = _Piece(self._arithmetic(tensors))
            piece = self._pieces["arithmetic"]
            given = [tensors[value.name] for value in piece.model.graph.input]
            inputs = [tensor.value for tensor in given if tensor.value is not None]
            outputs = [v for name in self._roundings if (v := tensors[name].value) is not None]
            if (len(inputs), len(outputs)) == (len(given), len(self._roundings)):
                piece.cases.setdefault(tuple(given), (sizes, inputs, outputs))
        for resize in self._resizes:
            for axis, before, after in resize.lengths(tensors) or ():
                if min(before, after) > 0:
                    self._add_resize(sizes, resize, axis, before, after)

    def _add_resize(self, sizes: Sizes, resize: Resize, axis: int, before: int, after: int) -> None:
        if (key := (resize.name, axis)) not in self._trials:
            trial = self._trials[key] = AxisTrial(resize, axis, opset_of(self._model))
            self._pieces[key] = _Piece(trial.as_model(), tolerance=resizes.ALLOWED_SHIFT)
        if (before, after) not in (cases := self._pieces[key].cases):
            inputs, expected = self._trials[key].case(before, after)
            cases[before, after] = (
                sizes,
                inputs[: len(self._pieces[key].model.graph.input)],
                [expected],
            )

    def _arithmetic(self, tensors: Tensors) -> onnx.ModelProto:
        """Return the nodes between the shapes, which become the inputs, and the roundings."""
        graph = self._model.graph
        ends = [value for node in graph for value in node.outputs if value.name in self._roundings]
        found = ancestors(graph, ends, through=reads_values)
        shapes = [name_of(node.outputs[0]) for node in found if not reads_values(node)]
        inputs = [helper.make_value_info(name, tensors[name].type) for name in shapes]
        outputs = [
            helper.make_tensor_value_info(
                name, tensors[name].dtype, [None] * len(tensors[name].shape or ())
            )
            for name in self._roundings
        ]
        nodes = list(filter(reads_values, found))
        return editing.part_as_proto(self._model, nodes, inputs, outputs)


def _wrong_sizes(piece: _Piece, target: Runtime, path: Path) -> Iterator[Sizes]:
    if len(piece.cases) < 2:
        return  # The probes have run the only one.
    model = onnx.ModelProto()
    model.CopyFrom(piece.model)
    with active(target, ModelFile.pack(store.save(model, path), path).path):
        for sizes, inputs, expected in piece.cases.values():
            if not _are_alike(target.infer(inputs), expected, piece.tolerance):
                yield sizes


def _are_alike(actual: Sequence[Array], expected: Sequence[Array], tolerance: float) -> bool:
    return all(
        one.size == other.size
        and np.allclose(one.ravel(), other.ravel(), rtol=1e-6, atol=tolerance, equal_nan=True)
        for one, other in zip(actual, expected, strict=True)
    )
