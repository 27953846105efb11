"""The inputs of a run: the plugin's description, with the user's names and axes applied."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

from onnxport.building.inputs.syntax import parse_dynamic
from onnxport.building.model.arguments import Arguments
from onnxport.errors import InputError
from onnxport.spec import Array, Axis, Feed, Input, Inputs, Sizes

MAX_ELEMENTS = 2**31
BATCH = "batch"
"""The name that declares an axis as the batch, and that the core gives to one that it finds."""


@dataclass(frozen=True)
class InputChoices:
    """The options that change the inputs, under the names that `Options` has for them."""

    input_names: Sequence[str] = ()
    static: bool = False
    dynamic: Sequence[str] = ()
    pixels: Sequence[str] = ()
    input_format: str | None = None


@dataclass(frozen=True)
class Plan:
    """The inputs of the file: their shapes, dtypes, names and places in the call of `forward`."""

    described: Inputs
    """The description of each input, under the name that the model knows."""
    names: tuple[str, ...]
    """The names in the file."""
    tensors: Mapping[str, Array] = field(default_factory=dict)
    """The values of each input that was given as a tensor, and not as an `Input`."""
    converted: Mapping[str, Input] = field(default_factory=dict)
    """For `--input-format`: the original description of each image that became uint8."""
    arguments: Arguments = field(default_factory=Arguments)
    """Where each input stands in the call of `forward`."""
    guessed: tuple[int, ...] = ()
    """The inputs whose batch axis was not declared, and is found by running the model."""
    other_batches: frozenset[str] = frozenset()
    """The axes that are not named `BATCH`, and that running the model has shown to be batches."""

    @property
    def specs(self) -> list[Input]:
        return list(self.described.inputs.values())

    @property
    def example(self) -> Feed | None:
        """The tensors, if there is one for every input and the file takes them as they are."""
        is_whole = len(self.tensors) == len(self.names) and not self.converted
        return tuple(self.tensors.values()) if is_whole else None

    @property
    def axes(self) -> dict[str, Axis]:
        """The dynamic axes, without those that are sums of others."""
        found: dict[str, Axis] = {}
        for spec in self.specs:
            for dim in spec.shape:
                if isinstance(dim, Axis) and dim.dynamic and not dim.terms:
                    found.setdefault(dim.name, dim)
        return found

    @property
    def sums(self) -> dict[str, Axis]:
        """The axes whose size is the sum of others."""
        dims = (dim for spec in self.specs for dim in spec.shape)
        return {dim.name: dim for dim in dims if isinstance(dim, Axis) and dim.terms}

    @property
    def only_first_axes_vary(self) -> bool:
        return all(isinstance(dim, int) for shape in self.declared_shapes() for dim in shape[1:])

    @property
    def only_batch_varies(self) -> bool:
        """Whether each dynamic axis is a batch that comes first in its inputs."""
        return self.only_first_axes_vary and self.axes.keys() <= {BATCH, *self.other_batches}

    def shapes(self, sizes: Sizes) -> list[tuple[int, ...]]:
        return [tuple(size_at(dim, sizes) for dim in spec.shape) for spec in self.specs]

    def declared_shapes(self) -> list[list[int | str]]:
        return [
            [d.name if isinstance(d, Axis) and d.dynamic else size_of(d) for d in spec.shape]
            for spec in self.specs
        ]

    def elements(self, sizes: Sizes) -> int:
        return sum(map(math.prod, self.shapes(sizes)))

    def with_specs(self, specs: Sequence[Input]) -> Plan:
        inputs = dict(zip(self.described.inputs, specs, strict=True))
        return replace(self, described=replace(self.described, inputs=inputs))

    def with_axis(self, name: str, axis: Axis) -> Plan:
        return self.map_dims(lambda _, __, dim: axis if name_of(dim) == name else dim)

    def map_dims(self, change: Callable[[int, int, int | Axis], int | Axis]) -> Plan:
        """Return the plan with `change` applied to each dimension of each input.

        `change` gets the index of the input, the position in its shape, and what is there. It does
        not get a sum, which follows its terms.
        """
        specs, changed = self.specs, dict[str | None, int | Axis]()
        shapes = [list(spec.shape) for spec in specs]
        for index, shape in enumerate(shapes):
            for position, dim in enumerate(shape):
                if not is_sum(dim):
                    shape[position] = change(index, position, dim)
                    changed.setdefault(name_of(dim), shape[position])

        def followed(dim: int | Axis) -> int | Axis:
            if not (isinstance(dim, Axis) and dim.terms):
                return dim
            terms = (changed.get(term.name, term) for term in dim.terms)
            axes = (t if isinstance(t, Axis) else Axis(str(t), t, dynamic=False) for t in terms)
            return reduce(operator.add, axes)

        pairs = zip(specs, shapes, strict=True)
        return self.with_specs([replace(spec, shape=[*map(followed, to)]) for spec, to in pairs])


def is_sum(dim: int | Axis) -> bool:
    return isinstance(dim, Axis) and bool(dim.terms)


def size_at(dim: int | Axis, sizes: Sizes) -> int:
    """Return the size of a dimension when the dynamic axes have these sizes."""
    if not isinstance(dim, Axis):
        return dim
    if dim.terms:
        return sum(size_at(term, sizes) for term in dim.terms)
    return sizes.get(dim.name, dim.size)


def size_of(dim: int | Axis) -> int:
    return dim.size if isinstance(dim, Axis) else dim


def name_of(dim: int | Axis) -> str | None:
    return dim.name if isinstance(dim, Axis) else None


def nearest_allowed(axis: Axis, size: float) -> int:
    """Return the allowed size that is nearest to `size`."""
    step = axis.multiple
    low = math.ceil(max(axis.min, 0) / step)
    high = axis.max // step if axis.max is not None else math.inf
    return int(min(max(math.floor(size / step + 0.5), low), high)) * step


def given_sizes(plan: Plan) -> Sizes:
    """Return the example's size for each dynamic axis, or the nearest that is allowed."""
    return {name: nearest_allowed(axis, max(axis.size, 1)) for name, axis in plan.axes.items()}


def sizes_above_one(plan: Plan) -> Sizes:
    """Return the given sizes raised to 2, since an exporter may take a 1 for a constant."""
    given = given_sizes(plan)
    return {name: nearest_allowed(plan.axes[name], max(size, 2)) for name, size in given.items()}


def multiples_between(first: int, last: int, step: int) -> range:
    """Return the multiples of `step` from `first` to `last`, both included."""
    return range(math.ceil(first / step) * step, last + 1, step)


def with_names_and_axes(plan: Plan, choices: InputChoices) -> Plan:
    """Apply `--input-names`, `--static` and `--dynamic`."""
    if names := choices.input_names:
        if len(set(names)) != len(plan.names) or len(names) != len(plan.names):
            raise InputError(
                f"--input-names needs one distinct name for each of: {', '.join(plan.names)}."
            )
        plan = replace(plan, names=tuple(names))
    if choices.static:
        plan = plan.map_dims(
            lambda _, __, dim: replace(dim, dynamic=False) if isinstance(dim, Axis) else dim
        )
    # Indices first, so that `--dynamic height,32..64` can narrow what `2=height` has named.
    for text in sorted(choices.dynamic, key=lambda text: isinstance(parse_dynamic(text).axis, str)):
        plan = _made_dynamic(plan, text)
    require_within_limit(plan, sizes_above_one(plan))
    return plan


def names_an_axis(text: str, plan: Plan) -> bool:
    """Return whether a `--dynamic` value applies to these inputs."""
    wanted = parse_dynamic(text)
    return bool(_places(plan, wanted.input, wanted.axis))


def require_within_limit(plan: Plan, sizes: Sizes) -> None:
    if plan.elements(sizes) > MAX_ELEMENTS:
        raise InputError(
            f"The inputs hold {plan.elements(sizes):,} values; the limit is {MAX_ELEMENTS:,}.",
            "Give a smaller shape. A dynamic axis needs only a typical size.",
        )


def _made_dynamic(plan: Plan, text: str) -> Plan:
    """Apply one `--dynamic` value."""
    wanted = parse_dynamic(text)
    places = _places(plan, wanted.input, wanted.axis)
    if not places:
        shapes = "; ".join(
            f"{name} [{', '.join(str(name_of(dim) or dim) for dim in spec.shape)}]"
            for name, spec in zip(plan.names, plan.specs, strict=True)
        )
        raise InputError(f"--dynamic {text} names no axis of the inputs.", f"They are: {shapes}.")
    index, position = places[0]
    old = plan.specs[index].shape[position]
    if is_sum(old):
        raise InputError(
            f"--dynamic {text} names the sum {name_of(old)}.", "Name one of its terms."
        )
    default_name = BATCH if position == 0 else f"{plan.names[index]}_{position}"
    axis = old if isinstance(old, Axis) else Axis(default_name, old)
    if wanted.name in plan.axes:
        axis = plan.axes[wanted.name]
    limits = wanted.limits
    axis = Axis(
        wanted.name or axis.name,
        axis.size,
        min=limits.get("min", axis.min),
        max=limits.get("max", axis.max),
        multiple=limits.get("multiple", axis.multiple),
    )
    if axis.max is not None and nearest_allowed(axis, axis.max) < max(axis.min, 1):
        raise InputError(f"--dynamic {text} allows no size.", "Widen the range.")
    # `INPUT:AXIS=NAME` gives that input an axis of its own. In any other form, the inputs that
    # shared the old axis go on sharing the new one.
    is_split_off = wanted.input is not None and wanted.name is not None
    names = {axis.name} if is_split_off else {axis.name, name_of(old) or axis.name}
    return plan.map_dims(
        lambda i, p, dim: axis if (i, p) in places or name_of(dim) in names else dim
    )


def _places(plan: Plan, input_name: str | None, axis: int | str) -> list[tuple[int, int]]:
    """Return the (input index, position) of each dimension that `axis` refers to.

    Without an input's name, an index refers to every input with the first one's size there.
    """
    places = [
        (index, position)
        for index, (own_name, spec) in enumerate(plan.described.inputs.items())
        if input_name in (None, own_name, plan.names[index])
        for position, dim in enumerate(spec.shape)
        if axis in (position, position - len(spec.shape), name_of(dim))
    ]
    sizes = [size_of(plan.specs[index].shape[position]) for index, position in places]
    return [place for place, size in zip(places, sizes, strict=True) if size == sizes[0]]
