"""Puts a verified network inside its steps, and cuts it out again.

Its tensors and its metadata keep their names behind `network/`. So no loader takes the whole file
for the bare network.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace

import numpy as np
import onnx
import onnx_ir as ir
from pydantic import TypeAdapter

from onnxport._runner import network, pipeline, vocabulary
from onnxport._runner.steps.detection import Boxes
from onnxport._runner.steps.end_to_end import RunDetector
from onnxport._support.arrays import numpy_dtype
from onnxport.end_to_end import detections, lowering
from onnxport.end_to_end.detections import Output
from onnxport.end_to_end.lowering import Batch
from onnxport.end_to_end.writer import PREFIX, Writer, merged, writer_of
from onnxport.errors import InputError
from onnxport.graph import editing, interface, metadata, store
from onnxport.graph.builder import END, INT64, Expr
from onnxport.graph.metadata import INNER, INTERFACE_KEY
from onnxport.result import TensorInfo

IMAGES = "images"
AXES = ("batch", "image_height", "image_width")
OLDEST_OPSET = 13
_PLACEHOLDER = "Network"
_STILL_TRUE = ("labels", "license", "author")


def outer_steps(steps: pipeline.Pipeline) -> pipeline.Pipeline:
    """Return the steps that are left for the runner, around the wrapped file."""
    first, last = steps.steps[0], steps.steps[-1]
    warnings = [step for step in steps.steps if step.kind == "left_out"]
    if isinstance(last, Boxes):
        settings = {name: getattr(last, name) for name in RunDetector.SETTINGS}
        reading = Boxes(labels=last.labels, layout="final", form="corners", **settings)
        return pipeline.Pipeline([first, *warnings, RunDetector(**settings), reading])
    ending = [last] if last.kind in lowering.ANSWERS else []
    return pipeline.Pipeline([first, *warnings, *vocabulary.parse([{"kind": "run"}]), *ending])


def takes_any_batch(steps: pipeline.Pipeline, calls: network.Network) -> bool:
    rows = steps.inference.adapted(calls).inputs[0].shape[0]
    return calls.range_of(rows) == network.AxisRange() and not _gives_lists(steps)


def _gives_lists(steps: pipeline.Pipeline) -> bool:
    return steps.steps[-1].to_dict().get("layout") == "lists"


def wrapped(
    inner: onnx.ModelProto,
    steps: pipeline.Pipeline,
    calls: network.Network,
    in_turns: bool,
    has_float64: bool = True,
) -> onnx.ModelProto:
    """Return the whole model. `in_turns` calls the network in a Loop, on few rows at a time."""
    graph, last = Writer(store.opset_of(inner), has_float64), steps.steps[-1]
    channels = 1 if steps.steps[0].to_dict()["color"] == "grey" else 3
    images, outer = graph.given(IMAGES, np.uint8, [*AXES, channels]), outer_steps(steps)
    defaults = outer.inference.inputs_by_name() if isinstance(outer.inference, RunDetector) else {}
    settings = {name: graph.given(name, value.dtype, []) for name, value in defaults.items()}
    for name, value in defaults.items():
        settings[name].value.const_value = ir.Tensor(value, name=name)

    batch = Batch.of(images)
    lowering.apply(steps.steps, range(1, steps.call), batch)
    rows = _within_range(batch.values, steps.inference.adapted(calls))
    if _gives_lists(steps):
        outputs = _lists_of_each(rows, steps, calls, batch)
    else:
        outputs = dict(enumerate((_in_turns if in_turns else _call)(rows, steps, calls, batch)))
    results = _results(steps, calls, batch, outputs, settings)
    ends = [graph.named(v, name, [AXES[0], *shape]).value for name, (v, shape) in results.items()]
    optional = [setting.value for setting in settings.values()]
    around = ir.Graph(
        [images.value, *optional], ends, nodes=graph.nodes, initializers=optional, name=PREFIX
    )
    model = _with_graph(inner, _spliced(ir.serde.serialize_graph(around), inner.graph))
    facts = metadata.facts(inner)
    labels = {"labels": last.to_dict()["labels"]} if last.to_dict().get("labels") else {}
    sides = interface.inputs_of(inner), interface.read(inner.graph.output)
    described = {
        **{key: facts[key] for key in _STILL_TRUE if key in facts},
        **labels,
        vocabulary.METADATA_KEY: vocabulary.to_text(outer.steps),
        INTERFACE_KEY: [list(map(asdict, side)) for side in sides],
    }
    metadata.describe(model, described | {INNER + key: text for key, text in facts.items()})
    return model


def _results(
    steps: pipeline.Pipeline,
    calls: network.Network,
    batch: Batch,
    outputs: dict[int, Expr],
    settings: dict[str, Expr],
) -> dict[str, Output]:
    last, first = steps.steps[-1], calls.outputs[steps.inference.output]
    if last.kind not in lowering.ANSWERS:
        return {
            info.name: (outputs[number], [size or "?" for size in info.shape[1:]])
            for number, info in enumerate(calls.outputs)
        }
    if not _gives_lists(steps):
        batch.values, batch.rank = outputs[steps.inference.output], len(first.shape)
        lowering.apply(steps.steps, range(steps.call + 1, len(steps.steps) - 1), batch)
    if isinstance(last, Boxes):
        return detections.answer(last, batch, outputs, settings)
    sizes = [size for size in first.shape[1:] if isinstance(size, int)]
    width = int(np.prod(sizes)) if len(sizes) == len(first.shape) - 1 else "values"
    return {lowering.ANSWERS[last.kind]: (batch.values.to("f4").reshaped(0, -1), [width])}


def _within_range(rows: Expr, calls: network.Network) -> Expr:
    """Return the network's input, through a node that fails at a size that was not verified."""
    graph, tensor = writer_of(rows), calls.inputs[0]
    ranges = [calls.range_of(size) for size in tensor.shape[1:]]
    sizes = rows.shape().sliced(0, 1, END)
    low, high, multiple = (
        graph.constant([getattr(each, name) or 2**31 - 1 for each in ranges])
        for name in ("min", "max", "multiple")
    )
    is_outside = (sizes < low) | (sizes > high) | (sizes % multiple > 0)
    # Fixed sizes are written as such, so that a runtime can plan for them.
    wanted = [n if isinstance(n, int) else rows.size(a) for a, n in enumerate(tensor.shape[1:], 1)]
    count = rows.size(0) * (1 - is_outside.to("f4").highest(0).to(INT64) * 3)
    dtype = numpy_dtype(tensor.dtype)
    rows = rows.op("Round") if dtype.kind in "iu" and rows.dtype.kind == "f" else rows
    checked = rows.to(dtype).reshaped(count.where(count > 0, -2), *wanted)
    graph.nodes[-1].name = f"{PREFIX}/the_network_does_not_take_an_image_of_this_size"
    return checked


def _call(rows: Expr, steps: pipeline.Pipeline, calls: network.Network, batch: Batch) -> list[Expr]:
    graph, has_batch_axis = writer_of(rows), steps.inference.to_dict()["has_batch_axis"]
    given = graph.named(rows if has_batch_axis else rows.squeezed(0), INNER + calls.inputs[0].name)
    dtypes = [numpy_dtype(tensor.dtype) for tensor in calls.outputs]
    outputs = graph.add_with_outputs(_PLACEHOLDER, [given], dtypes)
    for output, tensor in zip(outputs, calls.outputs, strict=True):
        output.value.name = INNER + tensor.name
    return outputs


def _in_turns(
    rows: Expr, steps: pipeline.Pipeline, calls: network.Network, batch: Batch
) -> list[Expr]:
    """Call the network on the smallest batches that it takes, with an image's views together."""
    graph, count, adapted = writer_of(rows), rows.size(0), steps.inference.adapted(calls)
    allowed = adapted.range_of(adapted.inputs[0].shape[0])
    size = next(n for n in map(allowed.filled, (batch.views, 1)) if allowed.allows(n))

    def turn(index: Expr) -> list[Expr]:
        chosen = (graph.constant(np.arange(size)) + index * size).at_most(count - 1)
        return _call(rows.taken(0, chosen), steps, calls, batch)

    return [merged(v).sliced(0, 0, count) for v in graph.loop((count + (size - 1)) / size, turn)]


def _lists_of_each(
    rows: Expr, steps: pipeline.Pipeline, calls: network.Network, batch: Batch
) -> dict[int, Expr]:
    """Call the network on each image, and fill up its lists to one length.

    The rows become the batch's values. Return the masks by their output's position, if any.
    """
    graph, last = writer_of(rows), steps.steps[-1]
    assert isinstance(last, Boxes)
    has_points = last.keypoints_output is not None
    starts = [graph.zeros("f4", 1, 6 + has_points * int(np.prod(last.keypoints)))]
    if last.masks_output is not None:
        starts.append(graph.zeros(np.uint8, 1, batch.input_size.taken(0, graph.constant([1, 0]))))

    def turn(index: Expr, *earlier: Expr) -> list[Expr]:
        outputs = _call(rows.taken(0, index), steps, calls, batch)
        own = replace(batch, values=outputs[steps.inference.output], rank=1)
        lowering.apply(steps.steps, range(steps.call + 1, len(steps.steps) - 1), own)
        lists = [detections.lists_as_rows(last, own.values, outputs)]
        if last.masks_output is not None:
            planes = (outputs[last.masks_output] > 0.5).to(np.uint8)
            lists.append(planes.reshaped(0, planes.shape().sliced(0, -2, END)))
        joined = [graph.joined(pair) for pair in zip(earlier, lists, strict=True)]
        return [*joined, earlier[0].size(0), own.values.size(0)]

    table, *planes, firsts, lengths = graph.loop(rows.size(0), turn, *starts)
    places = graph.counting(lengths.to("f4").highest(0).reshaped(1).to(INT64).at_least(1))
    places = (places + firsts).where(places < lengths, 0)
    batch.values = table.taken(0, places)
    return {} if last.masks_output is None else {last.masks_output: planes[0].taken(0, places)}


def _spliced(around: onnx.GraphProto, inner: onnx.GraphProto) -> onnx.GraphProto:
    """Put the network in the place of its placeholder."""
    inner = _renamed(inner, lambda name: INNER + name)
    for graph in list(store.graphs(around)):
        del graph.value_info[:]
        if _PLACEHOLDER in (types := [node.op_type for node in graph.node]):
            place = types.index(_PLACEHOLDER)
            del graph.node[place]
            for offset, node in enumerate(inner.node):
                graph.node.insert(place + offset, node)
            # Runtimes optimize a body well only if it holds its own weights.
            graph.initializer.extend(inner.initializer)
    return around


def _renamed(graph: onnx.GraphProto, rename: Callable[[str], str]) -> onnx.GraphProto:
    copy = onnx.GraphProto()
    copy.CopyFrom(graph)
    for each in store.graphs(copy):
        for value in (*each.input, *each.output, *each.initializer, *each.value_info):
            value.name = rename(value.name)
        for names in (side for node in each.node for side in (node.input, node.output)):
            names[:] = [name and rename(name) for name in names]
    return copy


def _with_graph(model: onnx.ModelProto, graph: onnx.GraphProto) -> onnx.ModelProto:
    return onnx.ModelProto(
        ir_version=model.ir_version,
        producer_name=model.producer_name,
        producer_version=model.producer_version,
        opset_import=model.opset_import,
        functions=model.functions,
        graph=graph,
    )


def is_wrapped(model: onnx.ModelProto) -> bool:
    return INTERFACE_KEY in metadata.facts(model)


def network_of(model: onnx.ModelProto) -> tuple[onnx.ModelProto, bool]:
    """Return the network of a wrapped model, and whether that calls it in a Loop."""

    def own_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
        return [
            node
            for node in graph.node
            if any(name.startswith(INNER) for name in node.output) and fed.isdisjoint(node.output)
        ]

    facts = metadata.facts(model)
    try:
        inputs, outputs = TypeAdapter(list[list[TensorInfo]]).validate_json(facts[INTERFACE_KEY])
        fed = {INNER + info.name for info in inputs}
        holder = next(filter(own_nodes, store.graphs(model.graph)))
    except (ValueError, StopIteration) as error:
        raise InputError("The network in the file cannot be found.", "Export it again.") from error
    weights = [tensor for tensor in holder.initializer if tensor.name.startswith(INNER)]
    graph = onnx.GraphProto(name="network", node=own_nodes(holder), initializer=weights)
    inner = _with_graph(model, _renamed(graph, lambda name: name.removeprefix(INNER)))
    inner.graph.input.extend(map(interface.value_info, inputs))
    inner.graph.output.extend(map(interface.value_info, outputs))
    own = {key.removeprefix(INNER): text for key, text in facts.items() if key.startswith(INNER)}
    metadata.describe(inner, own)
    return inner, holder.name != model.graph.name


def showing(model: onnx.ModelProto, names: Sequence[str], alone: bool) -> onnx.ModelProto:
    """Return a wrapped model that first gives the resized images of these names.

    If it gives them `alone`, the network is left out.
    """
    copy = _with_graph(model, model.graph)
    infos = (TensorInfo(name, "uint8", [f"{name}_{axis}" for axis in range(4)]) for name in names)
    del copy.graph.output[:]
    copy.graph.output.extend(
        [*map(interface.value_info, infos), *(() if alone else model.graph.output)]
    )
    converted = editing.from_proto(copy)
    editing.remove_unused(converted)
    return editing.to_proto(converted)


def requiring_all_inputs(model: onnx.ModelProto) -> onnx.ModelProto:
    copy, inputs = _with_graph(model, model.graph), {value.name for value in model.graph.input}
    del copy.graph.initializer[:]
    copy.graph.initializer.extend(t for t in model.graph.initializer if t.name not in inputs)
    return copy
