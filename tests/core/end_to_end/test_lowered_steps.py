"""Each step as nodes, against the runner's own, around networks that need no export."""

import itertools

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from onnxport._runner import adjusting, data, network, pipeline, vocabulary
from onnxport.answers import boxes
from onnxport.end_to_end import lowering, sizes, wrapping
from onnxport.end_to_end.writer import Writer
from onnxport.graph import interface

RNG = np.random.default_rng(0)
SHAPES = [(2, 37, 53), (1, 131, 77), (3, 8, 8), (1, 1, 1), (1, 2, 90), (1, 700, 3), (1, 48, 64)]
SHAPES += [(1, 44, 42), (1, 45, 42)]  # On each side of where Pillow swaps its passes.
SAME = "(float[n, a, b, c] x) => (float[n, a, b, c] y) {y = Identity(x)}"


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def built(text, before, after=(), opset=17, run=None, ranges=None):
    """Return the steps, the bare network, and a function that runs the wrapped one."""
    inner = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> g {text}')
    entries = [{"kind": "decode_image"}, *before, {"kind": "run", **(run or {})}, *after]
    steps, bare = pipeline.Pipeline(vocabulary.parse(entries)), session_of(inner)
    assert lowering.obstacle(steps) is None
    inputs, outputs = (
        [network.Tensor(i.name, i.dtype, i.shape) for i in interface.read(side)]
        for side in (inner.graph.input, inner.graph.output)
    )
    calls = network.Network(inputs, outputs, lambda f: bare.run(None, {"x": f[0]}), ranges or {})
    model = wrapping.wrapped(inner, steps, calls, not wrapping.takes_any_batch(steps, calls))
    onnx.checker.check_model(model, full_check=True)
    whole, names = session_of(model), [value.name for value in model.graph.output]

    def answer(images, **settings):
        feed = {k: np.array(v, "i8" if k == "max_boxes" else "f4") for k, v in settings.items()}
        return dict(zip(names, whole.run(None, {"images": images, **feed}), strict=True))

    return steps, calls, answer


def noise(*shape):
    return RNG.integers(0, 256, (*shape, 3), np.uint8)


def resize(**settings):
    return {"kind": "resize", "height": 24, "width": 32, **settings}


PREPARATIONS = [
    *([resize(filter=name)] for name in ("nearest", "bilinear", "bicubic", "area", "lanczos")),
    *([resize(filter=name, library="opencv")] for name in ("nearest", "bilinear")),
    [
        resize(library="opencv", fit="inside", rounding="half_even"),
        {"kind": "pad", "multiple": 16, "value": [114], "centred": True},
    ],
    [resize(fit="inside_either_way"), {"kind": "pad", "height": 33, "value": [1.5, 2, 300]}],
    [
        resize(fit="cover", rounding="down"),
        {"kind": "crop", "height": 21, "width": 20, "rounding": "half_even"},
    ],
    [{"kind": "crop", "height": 20, "width": 21, "odd_padding": "before"}, {"kind": "reverse"}],
    [{"kind": "crop_share", "height": 224 / 256, "width": 1.2}, resize()],
    [
        {"kind": "resize_short_side", "short": 20, "longest": 33},
        {"kind": "move_axis", "axis": -1, "to": 1},
        {"kind": "normalize", "mean": [1, 20, 3], "std": [57.3]},
    ],
]


@pytest.mark.parametrize("before", PREPARATIONS, ids=lambda s: "-".join(map(str, s[0].values())))
def test_the_network_gets_the_very_values_of_the_runner(before):
    steps, _, answer = built(SAME, before)
    for shape in SHAPES:
        images = noise(*shape)
        wanted = np.concatenate([steps.prepare(image).values for image in images])
        np.testing.assert_array_equal(answer(images)["y"], wanted, str(shape))


def test_opencv_s_bicubic_is_within_one_level():
    steps, _, answer = built(SAME, [resize(filter="bicubic", library="opencv")])
    for images in (noise(1, *shape[1:]) for shape in SHAPES):
        assert np.abs(answer(images)["y"] - steps.prepare(images[0]).values).max() <= 1


def sizes_in_a_graph(function):
    graph = Writer(17)
    sides = [graph.given(name, "i8", [1]) for name in "hw"]
    result = graph.named(graph.joined(function(*sides)), "size", [2])
    nodes = ir.Graph([s.value for s in sides], [result.value], nodes=graph.nodes, name="g")
    nodes.opset_imports[""] = 17
    session = session_of(ir.to_proto(ir.Model(nodes, ir_version=8)))
    return lambda h, w: tuple(session.run(None, {"h": np.array([h]), "w": np.array([w])})[0])


@pytest.mark.parametrize("rounding", ["half_up", "half_even"])
def test_a_size_at_an_exact_half_rounds_as_in_floats(rounding):
    (step,) = vocabulary.parse([resize(height=640, width=640, fit="inside", rounding=rounding)])
    size_for = sizes_in_a_graph(lambda h, w: sizes.of_resize(step, h, w))
    ties = [(h, w) for w in range(256, 9000, 256) for h in range(1, w) if h * 1280 % (2 * w) == w]
    assert any(h * (640 / w) != h * 640 / w for h, w in ties)
    for h, w in (*ties[::3], *RNG.integers(1, 5000, (200, 2)).tolist()):
        assert size_for(w, h) == tuple(max(n, 1) for n in step.size_for(w, h)), (h, w)


@pytest.mark.parametrize(("short", "longest"), [(800, 1333), (512, 1024)])
def test_the_longest_side_falls_short_where_it_does_in_floats(short, longest):
    (step,) = vocabulary.parse([{"kind": "resize_short_side", "short": short, "longest": longest}])
    size_for = sizes_in_a_graph(lambda h, w: sizes.of_short_side(step, h, w))
    pairs = [*RNG.integers(9, 6000, (1200, 2)).tolist(), *((512, w) for w in range(1000, 1100))]
    assert any(longest - 1 in step.size_for(*pair) for pair in pairs)
    assert [size_for(*pair) for pair in pairs] == [step.size_for(*pair) for pair in pairs]


def test_a_share_of_a_side_is_cut_off_as_in_floats():
    size_for = sizes_in_a_graph(lambda h, w: [sizes.share_of(h, 0.29), sizes.share_of(w, 2 / 3)])
    for side in range(4, 700):
        assert size_for(side, side) == (int(0.29 * side), int(2 / 3 * side))


@pytest.mark.parametrize(
    ("batch", "middle"), [("n", "unit_length"), ("1", "softmax"), ("3", "sigmoid"), ("2", "log")]
)
def test_mirrored_views_are_averaged_for_each_image(batch, middle):
    text = f"(float[{batch}, 4, 5, 3] x) => (float[{batch}, 60] y) {{y = Flatten(x)}}"
    scaling = {"kind": "normalize", "mean": [100], "std": [50]}
    before = [resize(height=4, width=5), scaling, {"kind": "mirror"}]
    after = [{"kind": "average_rows"}, {"kind": middle}, {"kind": "embedding"}]
    steps, calls, answer = built(text, before, after)
    for images in (noise(count, 9, 7) for count in (1, 2, 5)):
        wanted = [steps(image, calls)["embedding"] for image in images]
        np.testing.assert_allclose(answer(images)["embedding"], wanted, 1e-5, 1e-7)


def test_a_size_outside_the_verified_range_is_an_error():
    ranges = {"a": network.AxisRange(4, 16, 2)}
    _, _, answer = built(SAME, [], ranges=ranges)
    assert answer(noise(2, 6, 5))["y"].shape == (2, 6, 5, 3)
    for height in (2, 7, 18):
        with pytest.raises(Exception, match="does_not_take_an_image_of_this_size"):
            answer(noise(2, height, 5))


def table(name, shape, scale):
    """Write nodes that make a tensor of the image's first values, so that a blank one gives 0."""
    count = int(np.prod(shape))
    factors = ", ".join(map(str, np.broadcast_to(np.array(scale) / 255, shape).ravel()))
    return f"""
        {name}_end = Constant<value = int64[1] {{{count}}}>()
        {name}_scale = Constant<value = float[{count}] {{{factors}}}>()
        {name}_shape = Constant<value = int64[{len(shape) + 1}] {{-1, {str(list(shape))[1:-1]}}}>()
        {name}_cut = Slice({"flat" if name == "y" else "turned"}, zero, {name}_end, one)
        {name}_scaled = Mul({name}_cut, {name}_scale)
        {name} = Reshape({name}_scaled, {name}_shape)
    """


START = """
    zero = Constant<value = int64[1] {0}>()
    one = Constant<value = int64[1] {1}>()
    grey = Constant<value = float {114}>()
    flat = Flatten(x)
    moved = Transpose<perm = [0, 2, 1, 3]>(x)
    turned = Flatten(moved)
"""


def detector(first, second=None, batch="n"):
    outputs = [("y", *first), *([("z", *second)] if second else [])]
    declared = ", ".join(f"float[{batch}, {str(list(s))[1:-1]}] {n}" for n, s, _ in outputs)
    body = START + "".join(table(*output) for output in outputs)
    return f"(float[{batch}, 32, 32, 3] x) => ({declared}) {{{body}}}"


def anchors(*further):
    return (7 + len(further), 150), np.array([32, 32, 20, 20, 1, 1, 1, *further])[:, None]


LISTS = f"""(float[32, 32, 3] image) => (float[k] scores, float[k, 4] boxes, int64[k] classes,
    float[k, 2, 3] points, float[k, 1, 32, 32] planes) {{
    first = Constant<value = int64[1] {{0}}>()
    x = Unsqueeze(image, first)
    {START} {table("y", (3, 12), [16, 16, 32, 32, 1, 2, *[30] * 6])}
    rows = Squeeze(y, zero)
    parts = Constant<value = int64[4] {{4, 1, 1, 6}}>()
    b, s, c, p = Split<axis = 1>(rows, parts)
    all_scores = Squeeze(s, one)
    limit = Constant<value = float {{0.3}}>()
    kept = Greater(all_scores, limit)
    scores = Compress<axis = 0>(all_scores, kept)
    boxes = Compress<axis = 0>(b, kept)
    all_classes = Squeeze(c, one)
    whole = Cast<to = 7>(all_classes)
    classes = Compress<axis = 0>(whole, kept)
    shape = Constant<value = int64[3] {{3, 2, 3}}>()
    all_points = Reshape(p, shape)
    points = Compress<axis = 0>(all_points, kept)
    channels = Transpose<perm = [3, 0, 1, 2]>(x)
    shifted = Sub(channels, grey)
    planes = Compress<axis = 0>(shifted, kept)
}}"""
LISTS = LISTS.replace("] image)", "] given)").replace("(image,", "(given,")
LISTS = LISTS.replace("(x)", "(u)").replace("x = Uns", "u = Uns").replace("given", "x")
ANCHORS = {"layout": "anchors", "form": "centre", "iou": 0.5, "max_boxes": 40, "clip": True}
DETECTORS = {
    "anchors": (detector(anchors()), ANCHORS),
    "fixed batch": (detector(anchors(), batch="2"), ANCHORS),
    "keypoints": (detector(anchors(*[40] * 4)), ANCHORS | {"keypoints": [2, 2]}),
    "oriented": (detector(anchors(3)), ANCHORS | {"oriented": True}),
    "masks": (
        detector(anchors(1, 1), ((2, 8, 8), np.array([1, -1])[:, None, None])),
        ANCHORS | {"masks_output": 1},
    ),
    "rows": (detector(((50, 6), [20, 20, 32, 32, 1, 2])), {"layout": "rows", "form": "corners"}),
    "queries": (detector(((20, 3), 1), ((20, 4), 1)), {}),
    "queries with a background": (detector(((20, 4), 1), ((20, 4), 1)), {"max_boxes": 9}),
    "lists": (
        LISTS,
        {"layout": "lists", "form": "corners", "keypoints": [2, 3]}
        | {"keypoints_output": 3, "masks_output": 4},
    ),
}
SETTINGS = [{}, {"threshold": 0.1, "iou": 0.2}, {"iou": 1.0, "max_boxes": 2}, {"threshold": 1.0}]


@pytest.mark.parametrize(
    ("name", "opset"), [*((name, 17) for name in DETECTORS), ("masks", 13), ("oriented", 21)]
)
def test_each_image_of_a_batch_gets_the_runner_s_boxes(name, opset):
    text, settings = DETECTORS[name]
    before = [
        resize(height=32, library="opencv", fit="inside", rounding="half_even"),
        {"kind": "pad", "height": 32, "width": 32, "centred": True},
    ]
    last = {"kind": "boxes", "labels": list("abc"), **settings}
    steps, calls, answer = built(text, before, [last], opset, {"has_batch_axis": name != "lists"})
    batches = [noise(5, 32, 32), noise(3, 48, 45), noise(2, 21, 13), noise(1, 9, 9) * 0]
    batches[0][1] = batches[1][0] = 0
    reading, found = wrapping.outer_steps(steps), 0
    for images, given in itertools.product(batches, SETTINGS):
        outputs, own = (
            answer(images, **given),
            pipeline.Pipeline(adjusting.adjusted(steps.steps, given)),
        )
        for number, image in enumerate(images):
            rows = {key: values[number : number + 1] for key, values in outputs.items()}
            got, wanted = (
                reading.finish(data.Data(None, outputs=rows))["boxes"],
                own(image, calls)["boxes"],
            )
            assert len(got) == len(wanted), (images.shape, given, number)
            for one, other in zip(got, wanted, strict=True):
                assert list(one) == list(other) and not boxes.Closeness().difference(one, other)
            assert not any(v[0, len(got) :].any() for key, v in rows.items() if key != "counts")
            found += len(got)
    assert found > 20


@pytest.mark.parametrize(
    ("before", "after", "named"),
    [
        ([resize(library="opencv", filter="area")], [], "step 2 (resize)"),
        ([{"kind": "normalize", "mean": [0], "std": [2]}, resize()], [], "step 3 (resize)"),
        ([{"kind": "crop", "height": 4, "width": 4, "views": 10}], [], "step 2 (crop)"),
        ([{"kind": "missing", "name": "Sharpen"}], [], "Sharpen"),
        ([{"kind": "mirror"}], [{"kind": "embedding"}], "the mirrored copy of each image"),
        ([], [{"kind": "mask"}], "step 3 (mask)"),
    ],
)
def test_a_step_that_has_no_nodes_is_named(before, after, named):
    entries = [{"kind": "decode_image"}, *before, {"kind": "run"}, *after]
    assert lowering.obstacle(pipeline.Pipeline(vocabulary.parse(entries))) == named
