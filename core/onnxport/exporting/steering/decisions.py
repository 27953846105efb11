"""Notes each decision that a running model takes on a tensor, and forces some of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from onnxport._torch.dispatch import leaves_of, map_tensors, unobserved
from onnxport._torch.tracer import untraced
from onnxport.building.model.location import Location, call_site, locate, model_frames
from onnxport.exporting.rewrites.calls import call_name
from onnxport.exporting.steering.comparisons import Comparisons, as_whole_shape
from onnxport.exporting.steering.symbolic_numbers import SymbolicNumbers
from onnxport.following.instrumenting import Instrumented
from onnxport.following.numbers import unwrapped

Site = Hashable
"""The name of a call and the whole stack above it, like the key of an escape."""
DecisionKey = tuple[Site, int]
"""A site, and how often the run had been there before."""


def _equal(input: Tensor, other: Tensor) -> Tensor:
    """Compute `torch.equal` as a tensor. Where shapes differ, `==` would broadcast or fail."""
    one, two = input.reshape(-1), other.reshape(-1)
    # These two always have one length. If the tensors have one shape, they compare the tensors.
    is_equal = (torch.cat([one, two]) == torch.cat([two, one])).all()
    if input.dim() != other.dim():
        return is_equal & ~is_equal
    for axis in range(input.dim()):
        left, right = (torch.ones(t.size(axis), dtype=torch.int64).sum() for t in (input, other))
        is_equal = is_equal & (left == right)
    return is_equal


CONDITIONS: dict[str, Callable[..., Tensor]] = {
    "__bool__": lambda tensor: tensor,
    "is_nonzero": lambda tensor: tensor,
    "item": lambda tensor: tensor,
    "equal": _equal,
    "allclose": lambda *args, **kwargs: torch.isclose(*args, **kwargs).all(),
    "__contains__": lambda tensor, element: (tensor == element).any(),
}
"""For each call that gives Python a truth value, how that value is computed as a tensor."""
STEERABLE_CALLS = frozenset(CONDITIONS)


@dataclass(frozen=True)
class Decision:
    key: DecisionKey
    outcome: bool
    is_on_size: bool
    location: Location = field(compare=False)
    operand_count: int = field(compare=False)
    """How many tensors were compared to reach it. A decision on a size has none."""


@dataclass(frozen=True)
class BranchChoices:
    """Where a model decides, and which of its decisions on values are taken for it."""

    value_sites: frozenset[Site]
    size_sites: frozenset[Site] = frozenset()
    forced: Mapping[DecisionKey, bool] = field(default_factory=dict)
    instrumented: Instrumented = field(default_factory=Instrumented)
    selects_nothing: bool = False
    hides_export: bool = False
    """Tell the model that it is not being exported, so that it leaves out no branch."""


class Steering(TorchFunctionMode):
    """Notes and forces the decisions of one run of a model."""

    def __init__(self, choices: BranchChoices, module_names: dict[int, str]) -> None:
        super().__init__()
        self.decisions: list[Decision] = []
        self.conditions: list[Tensor] = []
        """One truth value for each decision, as the model computed it."""
        self.operands: list[Tensor] = []
        """What the conditions on values compare, each as a row of floats."""
        self.numbers = SymbolicNumbers(self._compared)
        self.lines: set[tuple[str, int]] = set()
        """Those at which a value was steered."""
        self._choices, self._module_names = choices, module_names
        self._visits = Counter[Site]()
        self._comparisons = Comparisons()
        self._answers: dict[Hashable, bool] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, call_name(func)
        if name in CONDITIONS:
            site = name, call_site()
            is_value = site in self._choices.value_sites
            if is_value:
                location = locate(model_frames(), self._module_names)
                self.lines.add((location.file, location.line))
            if is_value or site in self._choices.size_sites:
                if name == "item" and args[0].dtype != torch.bool:
                    return self.numbers.of(func(*args), args[0], not is_value)
                condition = CONDITIONS[name](*args, **kwargs)
                # Asked again, a question gets the same answer, so it adds no impossible paths.
                question = self._comparisons.question_of(condition)
                if question not in self._answers:
                    operands = self._comparisons.operands_of(args[:2]) if is_value else None
                    evaluate = partial(func, *args, **kwargs)
                    self._answers[question] = self._decide(site, condition, operands, evaluate)
                return self._answers[question]
        if self._choices.selects_nothing:
            args = _selecting_nothing(name, args)
        result, leaves = self._call(func, args, kwargs)
        self._comparisons.note_call(name, leaves, result)
        return as_whole_shape(result)

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, list[Any]]:
        """Return the result and the flat arguments. A symbolic number goes as a tensor."""
        leaves = leaves_of((args, kwargs))
        if any(map(self.numbers.holds, leaves)):
            dtype = torch.float64 if kwargs.get("dtype") is torch.float64 else torch.float32
            tensor_args, tensor_kwargs = self.numbers.as_operand((args, kwargs), dtype)
            try:
                return func(*tensor_args, **tensor_kwargs), leaves_of((tensor_args, tensor_kwargs))
            except TypeError:
                args, kwargs = unwrapped((args, kwargs), self.numbers)
        return func(*args, **kwargs), leaves

    def _compared(self, condition: Tensor, operands: list[Any], is_size: bool) -> bool:
        site = "comparison", call_site()
        return self._decide(site, condition, None if is_size else operands, condition.__bool__)

    def _decide(
        self,
        site: Site,
        condition: Tensor,
        operands: list[Any] | None,
        evaluate: Callable[[], bool],
    ) -> bool:
        """Note a decision, and return its outcome. One on sizes has no `operands`."""
        choices, key = self._choices, (site, self._visits[site])
        self._visits[site] += 1
        rows = list(map(_as_row, operands or ()))
        self.operands += rows
        self.conditions.append(condition.reshape(()).to(torch.bool).clone())
        outcome = choices.forced[key] if key in choices.forced else bool(evaluate())
        location = locate(model_frames(), self._module_names)
        self.decisions.append(Decision(key, outcome, operands is None, location, len(rows)))
        return outcome


def _as_row(operand: Any) -> Tensor:
    tensor = operand if isinstance(operand, Tensor) else torch.tensor(operand * 1.0)
    return tensor.reshape(-1).to(torch.float32).clone()


def _selecting_nothing(name: str, args: Any) -> Any:
    """Return the arguments of a torch call, with masks that are all false if the call selects.

    That leads a model down its paths for "nothing was found". Such a path usually cannot be forced,
    since its code works on empty tensors only.
    """
    if name in ("nonzero", "argwhere") or (name == "where" and len(args) == 1):
        return _cleared(args[0]), *args[1:]
    if name in ("__getitem__", "masked_select") and len(args) == 2:
        return args[0], map_tensors(lambda t: _cleared(t) if t.dtype == torch.bool else t, args[1])
    return args


def _cleared(mask: Tensor) -> Tensor:
    """Return a mask of zeros that a trace takes for a copy, and so keeps the true mask."""
    copy = mask.clone()
    with untraced(), unobserved():
        copy.zero_()
    return copy
