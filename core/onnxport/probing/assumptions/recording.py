"""What one run of a model shows."""

from __future__ import annotations

import dis
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any

from onnxport.building.model.location import Location
from onnxport.building.model.source_files import is_user_code
from onnxport.probing.assumptions.dataflow import Origin
from onnxport.spec import Array

Overrides = Mapping[Hashable, Callable[[bool], bool]]
"""By the key of a truth value, a function from the real one to the one that the model gets."""
COMPARISON, STATE = "comparison", "state"
"""The `call` of an escape that Python's own comparison makes, and of what an earlier call left."""


@dataclass(frozen=True)
class Assumption:
    """What a trace takes for granted at a line."""

    location: Location
    text: str
    """It follows "assumes that"."""


@dataclass(frozen=True, eq=False)
class Escape:
    """A value of the input that left the graph, or a comparison of one that did."""

    key: Hashable
    """The call and the whole stack above it, which tells the callers of a helper apart."""
    location: Location
    call: str
    value: Any
    """The Python value, or None where the value became a constant tensor instead."""
    sources: frozenset[Hashable] = frozenset()
    """The keys of the earlier escapes that it was computed from."""
    only_reports: bool = False
    is_inside_try: bool = False
    """There, even an assert may choose a path."""
    assumption: Assumption | None = None

    @property
    def is_truth(self) -> bool:
        return isinstance(self.value, bool)

    @property
    def line(self) -> tuple[str, int]:
        return self.location.file, self.location.line


class Kind(Enum):
    """What a model does with a number that it computed from sizes."""

    COMPARED = auto()
    COUNTED = auto()
    """A loop runs that often."""
    TAKEN = auto()
    """Python takes the plain number, and what becomes of it is not seen."""
    SPELLED = auto()
    """The same for a text that holds the number. Not even `torch.export` notices that."""
    PASSED = auto()
    """It goes to torch, and changes so seldom that no other probe would show it frozen."""
    STEP = auto()
    """Later sizes may change their course at a slice's bound, or where a padding starts anew."""


@dataclass(frozen=True)
class Condition:
    kind: Kind
    site: Hashable
    assumption: Assumption
    formula: Any
    """See `formulas`."""
    outcome: Any


@dataclass
class Threshold:
    location: Location
    calls: int = 0
    sides: set[bool] = field(default_factory=set)
    """Whether values were above it, and whether they were not."""
    middle: float | None = None
    """A number among the values, if all are on one side and they differ."""
    ends: tuple[float, ...] = ()
    """The lowest and the highest of its first values, if all are on one side."""


@dataclass
class Recording:
    escapes: dict[Hashable, Escape] = field(default_factory=dict)
    outcomes: dict[Hashable, list[bool]] = field(default_factory=dict)
    """What each truth value was, each time that it was reached."""
    lost: dict[Hashable, Assumption] = field(default_factory=dict)
    """The escapes whose value went where nothing can follow it."""
    conditions: dict[Hashable, Condition] = field(default_factory=dict)
    """The same condition has the same key in every run."""
    sizes_read: dict[Hashable, float] = field(default_factory=dict)
    size_branches: set[Hashable] = field(default_factory=set)
    """Where the model branches on a size that the tracer follows, keyed like escapes."""
    lines_read: set[tuple[str, int]] = field(default_factory=set)
    """Those at which the model reads a value, or the length of a selection."""
    passes_values_as_numbers: bool = False
    sizes_listed: set[tuple[str, int]] = field(default_factory=set)
    """The lines at which sizes pass between a tensor and a list."""
    varying_results: set[tuple[str, int]] = field(default_factory=set)
    """The results of lifted regions whose shape depends on values, by region and position."""

    operators: dict[str, Location] = field(default_factory=dict)
    """The first place that uses each operator."""
    value_operators: set[str] = field(default_factory=set)
    """The operators that are applied to values of the inputs."""
    selective_calls: set[Hashable] = field(default_factory=set)
    """Where floats from the inputs are clamped or compared, which noise may pass unchanged."""
    python_floats: set[float] = field(default_factory=set)
    """The floats that the model computes with, before an exporter rounds them to float32."""
    rounds_values: bool = False
    """Python rounds a float that it computed from a value."""
    compared_integers: set[int] = field(default_factory=set)
    """The integers that the model looks for among integers from its inputs."""
    compared_floats: set[float] = field(default_factory=set)
    """The same among floats."""
    thresholds: dict[float, Threshold] = field(default_factory=dict)
    """The constants that floats from the inputs are ordered against."""
    far_bounds: set[float] = field(default_factory=set)
    """The large constants at which they are clamped."""
    expects_non_finite: bool = False
    """The model tests values from its inputs for NaN or infinity, or replaces those."""
    cost: int = 0

    digests: tuple[int, ...] = ()
    """For each output, a hash of how it was computed. It does not depend on the input's values."""
    outputs: list[Origin] = field(default_factory=list)
    results: list[Array] = field(default_factory=list)
    """The outputs themselves, if they were asked for."""
    writes: dict[str, bool] = field(default_factory=dict)
    """What the run left changed in the model, and whether that derives from the input's values."""
    constants_written: frozenset[tuple[str, Hashable]] = frozenset()
    """The flags, modes and plain numbers among that, with their values."""
    error: Exception | None = None

    def with_values_of(self, other: Recording) -> Recording:
        """Return this recording, with what the model's own run shows of its values and sizes."""
        return replace(
            self,
            conditions=other.conditions,
            sizes_listed=self.sizes_listed | other.sizes_listed,
            value_operators=self.value_operators | other.value_operators,
            python_floats=self.python_floats | other.python_floats,
            compared_integers=self.compared_integers | other.compared_integers,
            compared_floats=self.compared_floats | other.compared_floats,
            thresholds=other.thresholds,
            far_bounds=other.far_bounds,
            expects_non_finite=other.expects_non_finite,
        )

    @property
    def outline(self) -> list[int]:
        """The operators that make the outputs, whatever their sizes and numbers."""
        return [origin.outline for origin in self.outputs]

    @property
    def raised_on_purpose(self) -> bool:
        """Whether the error came from a `raise` or `assert` of the model, or a check of torch."""
        if self.error is None or (last := self.error.__traceback__) is None:
            return False
        while last.tb_next:
            last = last.tb_next
        code = last.tb_frame.f_code
        is_check = (
            is_user_code(code.co_filename)
            or code.co_name in ("_assert", "_check_with")
            or not {"distributions", "testing"}.isdisjoint(Path(code.co_filename).parts)
        )
        return is_check and dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
