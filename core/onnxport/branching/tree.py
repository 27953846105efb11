"""Joins the graphs of the paths, fork by fork."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx

from onnxport.branching.paths import CannotBranch, CodePath, Decisions
from onnxport.exporting.steering.decisions import DecisionKey
from onnxport.graph.joining.choices import merged
from onnxport.graph.joining.expressions import Branch, Expressions, Value
from onnxport.graph.joining.writing import as_model


class PathTree:
    """The paths of a model, which share their decisions up to where they fork."""

    def __init__(self, paths: Sequence[CodePath]) -> None:
        self.paths = paths
        self.branches: dict[DecisionKey, Branch] = {}
        """The decisions at which some paths fork."""
        self.forks: dict[CodePath, Decisions] = dict.fromkeys(paths, ())
        """For each path, its decisions at those forks."""
        self._add_forks(paths)

    def joined(
        self, graphs: Mapping[CodePath, onnx.ModelProto], output_names: Sequence[str]
    ) -> onnx.ModelProto:
        """Join the graphs. In each, the conditions of its path follow the model's outputs."""
        expressions, results = Expressions(), dict[CodePath, list[Value]]()
        for path, graph in graphs.items():
            values = expressions.read(graph)
            results[path] = [values[output.name] for output in graph.graph.output]
        count = len(output_names)
        for index, name in enumerate(output_names):
            if len({values[index].element_type for values in results.values()}) > 1:
                raise CannotBranch(f"the output {name} has another dtype on some paths")

        def join(paths: Sequence[CodePath]) -> list[Value]:
            if len(paths) == 1:
                return results[paths[0]][:count]
            index, if_true, if_false = _fork(paths)
            branch = self.branches[paths[0].decisions[index].key]
            outputs = list(zip(join(if_true), join(if_false), strict=True))
            return merged(expressions, branch, results[paths[0]][count + index], outputs)

        outputs = dict(zip(output_names, join(self.paths), strict=True))
        model = as_model(graphs[self.paths[0]], outputs)
        domains = {e.domain: e for graph in graphs.values() for e in graph.opset_import}
        del model.opset_import[:]
        model.opset_import.extend(domains.values())
        return model

    def _add_forks(self, paths: Sequence[CodePath]) -> None:
        if len(paths) > 1:
            index, if_true, if_false = _fork(paths)
            key = paths[0].decisions[index].key
            self.branches.setdefault(key, Branch(f"branch_{len(self.branches)}"))
            for path in paths:
                self.forks[path] += (path.decisions[index],)
            self._add_forks(if_true)
            self._add_forks(if_false)


def _fork(paths: Sequence[CodePath]) -> tuple[int, list[CodePath], list[CodePath]]:
    """Return the position of the first decision in which the paths differ, and each side."""
    for index, decisions in enumerate(zip(*(path.decisions for path in paths), strict=False)):
        if len({decision.key for decision in decisions}) > 1:
            break
        if len({decision.outcome for decision in decisions}) > 1:
            if_true = [path for path in paths if path.decisions[index].outcome]
            return index, if_true, [path for path in paths if path not in if_true]
    raise CannotBranch("the paths also part where Python decides on a plain number")
