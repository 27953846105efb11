"""The step `boxes` as nodes. No tensor is ever empty, since runtimes disagree most about those."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from onnxport._runner.detecting.suppression import CLASS_SPACING, MOST_CANDIDATES, TINY
from onnxport._runner.steps.detection import AROUND, Boxes
from onnxport.end_to_end import masks
from onnxport.end_to_end.lowering import Batch
from onnxport.end_to_end.writer import count_of, merged, picked, writer_of
from onnxport.graph.builder import END, INT64, Expr

DETECTIONS = "detections"
_ROWS_AT_ONCE = 128

Output = tuple[Expr, list[int | str]]
"""A value, with its shape after the batch axis."""


@dataclass(frozen=True)
class Found:
    """Each value starts with [images, candidates]."""

    table: Expr
    """The box, and then the further values."""
    scores: Expr
    classes: Expr
    counts: Expr
    """Whether the candidate counts."""
    positions: Expr

    def best_first(self, most: Expr) -> Found:
        """Sort by score. Equal ones keep their order, which not every runtime's TopK does."""
        graph, length = self.scores.builder, self._length(most)
        scores, order = _top(self.scores.where(self.counts, -1), length)
        before = scores.taken(1, (graph.counting(length) - 1).at_least(0))
        runs = (scores < before).to("f4").op("CumSum", graph.constant(1))
        keys = runs * self.scores.size(1).to("f4") + order.to("f4")
        return self._in_order(picked(order, _top(keys * -1, length)[1]), most)

    def without(self, is_dropped: Expr, most: Expr) -> Found:
        left = replace(self, counts=self.counts & ~is_dropped)
        return left._in_order(
            _top(self.ranks().where(left.counts, -1), left._length(most))[1], most
        )

    def _length(self, most: Expr) -> Expr:
        """Return how many places hold those that count in each image, up to `most`."""
        longest = self.counts.to("f4").summed(1).highest(0).reshaped(1).to(INT64)
        return longest.at_most(most).at_least(1)

    def _in_order(self, order: Expr, most: Expr) -> Found:
        table, scores, classes, positions = (
            picked(each, order) for each in (self.table, self.scores, self.classes, self.positions)
        )
        counts = order.builder.counting(order.size(1)) < count_of(self.counts, 1).at_most(most)
        return Found(table, scores, classes, counts, positions)

    def ranks(self) -> Expr:
        """Return numbers that fall along each row, so that no runtime has a tie to break."""
        length = self.scores.size(1)
        return (length - length.builder.counting(length)).to("f4").op("Expand", self.scores.shape())


def _top(values: Expr, count: Expr) -> list[Expr]:
    return values.builder.add_with_outputs("TopK", [values, count], ["f4", INT64], axis=1)


def lists_as_rows(step: Boxes, scores: Expr, outputs: Sequence[Expr]) -> Expr:
    """Return one image's lists in the layout `rows`."""
    boxes, classes = outputs[step.boxes_output], outputs[step.classes_output]
    columns = [boxes, scores.unsqueezed(1), classes.unsqueezed(1)]
    if step.keypoints_output is not None:
        columns.append(outputs[step.keypoints_output].op("Flatten", axis=1))
    return scores.builder.joined([column.to("f4") for column in columns], axis=1)


def answer(
    step: Boxes, batch: Batch, outputs: Mapping[int, Expr], settings: Mapping[str, Expr]
) -> dict[str, Output]:
    """Return the file's outputs. For lists, `batch` has rows and the masks are bytes."""
    graph, iou = writer_of(batch.values), settings["iou"].reshaped(1)
    most, suppresses = settings["max_boxes"].reshaped(1).at_least(0), iou < 1
    found = _read(step, batch.values.to("f4"), outputs, settings["threshold"])
    found = found.best_first(
        graph.constant([MOST_CANDIDATES]).where(suppresses, found.scores.size(1))
    )
    if step.form != "corners" and not step.oriented:
        centres, halves = found.table.sliced(2, 0, 2), found.table.sliced(2, 2, 4) / 2
        has_more = bool(step.keypoints) or step.masks_output is not None
        further = [found.table.sliced(2, 4, END)] if has_more else []
        found = replace(
            found, table=graph.joined([centres - halves, centres + halves, *further], 2)
        )
    if step.oriented:
        is_dropped = _overlapped_oriented(found, iou)
    else:
        is_dropped = _overlapped_upright(found, iou, most.where(suppresses, 1))
    found = found.without(is_dropped & suppresses, most)
    extra: dict[str, Output] = {}
    if step.masks_output is not None:
        found, planes = _with_masks(step, found, outputs[step.masks_output], batch, most)
        extra["masks"] = planes, [DETECTIONS, "image_height", "image_width"]
    places = _places(step, found.table, batch)
    places |= {"scores": (found.scores, []), "classes": (found.classes, [])}
    names = ("boxes", "scores", "classes", "counts", *places)
    results: dict[str, Output] = {"counts": (count_of(found.counts, 1).squeezed(1), [])}
    for name, (values, shape) in places.items():
        counts = found.counts.reshaped(0, 0, *[1] * len(shape))
        results[name] = values.where(counts, 0), [DETECTIONS, *shape]
    return {name: results[name] for name in names} | extra


def _read(step: Boxes, values: Expr, outputs: Mapping[int, Expr], threshold: Expr) -> Found:
    graph, labels = values.builder, len(step.labels)
    if step.layout == "queries":
        own = values.sliced(2, 0, labels)
        each = graph.counting(own.size(1) * own.size(2))
        is_best = graph.counting(own.size(2)).equals(_best_class(own, 2))
        # With a further class, for no object, only a query's best class counts.
        counts = ((own > threshold) & (is_best | ~(values.size(2) > labels))).reshaped(0, -1)
        table = outputs[step.boxes_output].to("f4").taken(1, each / own.size(2))
        scores = own.reshaped(0, -1)
        classes = (each % own.size(2)).op("Expand", scores.shape())
    else:
        if step.layout == "anchors":
            own, skipped = values.sliced(1, 4, 4 + labels), labels
            scores, classes = own.highest(1).squeezed(1), _best_class(own, 1).squeezed(1)
            axis = 1
        else:
            scores, classes = (values.sliced(2, n, n + 1).squeezed(2) for n in (4, 5))
            classes, skipped, axis = classes.op("Round").to(INT64), 2, 2
        kept = graph.counting(values.size(axis) - skipped)
        table = values.taken(axis, kept.where(kept < 4, kept + skipped))
        table, counts = table.transposed(0, 2, 1) if axis == 1 else table, scores > threshold
        # The rows that fill up lists have a score of 0, whatever the threshold.
        counts = counts & (scores > 0) if step.layout == "lists" else counts
    positions = graph.counting(scores.size(1)).op("Expand", scores.shape())
    return Found(table, scores, classes, counts, positions)


def _best_class(scores: Expr, axis: int) -> Expr:
    return scores.builder.add("ArgMax", [scores], INT64, axis=axis)


def _spaced(found: Found, columns: int) -> Expr:
    """Move each class aside by the runner's distance, so that close calls round alike."""
    points = found.table.sliced(2, 0, columns)
    counted = points.where(found.counts.unsqueezed(2), points.sliced(1, 0, 1)).reshaped(0, 1, -1)
    spacing = (counted.highest(2) + (counted * -1).highest(2) + 1).at_least(CLASS_SPACING)
    return points + found.classes.to("f4").unsqueezed(2) * spacing


def _overlapped_upright(found: Found, iou: Expr, most: Expr) -> Expr:
    """Return which boxes are dropped. Those that do not count come last, and so drop none."""
    graph, boxes, length = iou.builder, _spaced(found, 4), found.scores.size(1)
    # The operator would turn a box of negative size around, and OpenVINO's drops at an equal IoU.
    starts = boxes.sliced(2, 0, 2)
    boxes = graph.joined([starts, boxes.sliced(2, 2, 4).at_least(starts)], axis=2)
    limits = most.at_most(length).at_least(1), iou.at_least(1e-30).at_most(1)
    kept = graph.add("NonMaxSuppression", [boxes, found.ranks().unsqueezed(1), *limits], INT64)
    places = (kept.sliced(1, 0, 1) * length + kept.sliced(1, 2, 3)).reshaped(-1)
    none = writer_of(iou).zeros("f4", found.scores.size(0) * length)
    marks = none.op("ScatterElements", places, places.to("f4") + 1)
    return marks.reshaped(-1, length) < 0.5


def _overlapped_oriented(found: Found, iou: Expr) -> Expr:
    """Return which boxes any better one overlaps, by ProbIoU as in the runner's `gaussian_iou`."""
    graph, length, centres = writer_of(iou), found.scores.size(1), _spaced(found, 2)
    width, height, angle = (found.table.sliced(2, n, n + 1 or END) for n in (2, 3, -1))
    along, across = width * width / 12, height * height / 12
    cos, sin = angle.op("Cos"), angle.op("Sin")
    columns = [
        *(centres.sliced(2, n, n + 1) for n in (0, 1)),
        along * (cos * cos) + across * (sin * sin),
        along * (sin * sin) + across * (cos * cos),
        (along - across) * cos * sin,
        width * height,
    ]
    those, places = [column.transposed(0, 2, 1) for column in columns], graph.counting(length)
    block = length.at_most(_ROWS_AT_ONCE)

    def some_rows(turn: Expr) -> list[Expr]:
        rows = (graph.counting(block) + turn * block).at_most(length - 1)
        pairs = [(c.taken(1, rows), other) for c, other in zip(columns, those, strict=True)]
        dx, dy = (one - other for one, other in pairs[:2])
        xx, yy, xy = (one + other for one, other in pairs[2:5])
        determinant, areas = xx * yy - xy * xy, pairs[5][0] * pairs[5][1] / 144
        apart = yy * (dx * dx) - xy * 2 * dx * dy + xx * (dy * dy)
        unlike = (determinant / (areas.op("Abs") * 4 + TINY) + TINY).op("Log") / 2
        distance = (apart / ((determinant + TINY) * 4) + unlike).at_least(TINY)
        overlaps = 1 - (1 - (distance * -1).op("Exp") + TINY).op("Sqrt")
        return [((overlaps > iou) & (places < rows.unsqueezed(1))).to("f4").highest(2)]

    (blocks,) = graph.loop((length + block - 1) / block, some_rows)
    return blocks.transposed(1, 0, 2, 3).reshaped(0, -1).sliced(1, 0, length) > 0


def _with_masks(
    step: Boxes, found: Found, source: Expr, batch: Batch, most: Expr
) -> tuple[Found, Expr]:
    """Return the detections that have a mask, and the masks."""
    graph, shape, length = writer_of(source), found.scores.shape(), found.scores.size(1)

    def one_mask(turn: Expr) -> list[Expr]:
        image, row = turn / length, merged(found.table).taken(0, turn)
        if step.layout == "lists":
            place = image * source.size(1) + merged(found.positions).taken(0, turn)
            patch = masks.from_plane(merged(source).taken(0, place).squeezed(0))
        else:
            prototypes = source.taken(0, image).squeezed(0).to("f4")
            patch = masks.from_prototypes(prototypes, row, batch.input_size)
        values = patch.values * merged(found.counts).taken(0, turn).to("f4")
        return [masks.in_the_image(replace(patch, values=values), batch), values.op("ReduceMax")]

    planes, peaks = graph.loop(found.scores.size(0) * length, one_mask)
    if step.layout == "lists":
        return found, planes.reshaped(shape, planes.shape().sliced(0, 1, 3))
    found = replace(found, positions=graph.counting(planes.size(0)).reshaped(shape))
    found = found.without(peaks.reshaped(shape) < 0.5, most)
    # The rows that do not count come from detections whose masks are empty.
    return found, planes.taken(0, found.positions)


def _places(step: Boxes, table: Expr, batch: Batch) -> dict[str, Output]:
    """Return the boxes and their keypoints in the pixels of the images."""
    graph, size = table.builder, batch.original_size.to("f4")

    def mapped_back(points: Expr) -> Expr:
        points = points * size if step.form == "shares" else (points - batch.offset) / batch.scale
        return points.at_least(0).at_most(size) if step.clip else points

    if step.oriented:
        centres = (table.sliced(2, 0, 2) - batch.offset) / batch.scale
        sides, angle = table.sliced(2, 2, 4) / batch.scale, table.sliced(2, -1, END)
        cos, sin = angle.op("Cos"), angle.op("Sin")
        turns = graph.joined([cos, sin, sin * -1, cos], axis=2).reshaped(0, 0, 2, 2)
        corners = (
            centres.unsqueezed(2) + (graph.constant(AROUND, "f4") * sides.unsqueezed(2)) @ turns
        )
        around = graph.joined([(corners * -1).highest(2) * -1, corners.highest(2)], axis=3)
        return {
            "boxes": (around.squeezed(2), [4]),
            "oriented": (graph.joined([centres, sides, angle], axis=2), [5]),
            "corners": (corners, [4, 2]),
        }
    boxes = mapped_back(table.sliced(2, 0, 4).reshaped(0, 0, 2, 2)).reshaped(0, 0, 4)
    places: dict[str, Output] = {"boxes": (boxes, [4])}
    if step.keypoints:
        points = table.sliced(2, 4, END).reshaped(0, 0, *step.keypoints)
        parts = [mapped_back(points.sliced(3, 0, 2))]
        parts += [points.sliced(3, 2, END)] if step.keypoints[1] > 2 else []
        places["keypoints"] = graph.joined(parts, axis=3), [*step.keypoints]
    return places
