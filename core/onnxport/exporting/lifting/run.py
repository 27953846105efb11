"""What one run of lifted code knows, and what it reports."""

from __future__ import annotations

import itertools
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

from onnxport._torch.dispatch import without_modes
from onnxport._torch.tracer import untraced
from onnxport.building.model.location import Location, locate, model_frames
from onnxport.exporting.lifting.aliases import Aliases
from onnxport.exporting.rewrites.calls import replaced
from onnxport.exporting.steering.symbolic_numbers import SymbolicNumbers
from onnxport.following.numbers import Function, unwrapped

Line = tuple[str, int]
REGION = "region"
"""What the name of each lifted node starts with."""


class Site(NamedTuple):
    """The test of a branch, or what a loop goes through."""

    file: str
    first_line: int
    last_line: int
    column: int
    last_column: int
    is_guard: bool
    """It tests a flag that stands for `break`, `continue` or `return`."""
    kind: str = ""
    """Tells apart two sites at one place, such as the test and the lookup of `if flags[0]`."""

    @property
    def name(self) -> str:
        """What its nodes are called. A file holds nothing about the user's folders."""
        return f"{REGION}{zlib.crc32(repr((Path(self.file).name, *self[1:])).encode()):08x}"

    @property
    def lines(self) -> list[Line]:
        return [(self.file, line) for line in range(self.first_line, self.last_line + 1)]


class Stuck(BaseException):
    """Says why a region cannot be lifted. No handler of the model's own may catch it."""

    def __init__(self, reason: str, is_final: bool = True) -> None:
        super().__init__(reason)
        self.reason, self.location = reason, locate(model_frames(), {})
        self.is_final = is_final
        """No other input would help."""
        self.loop: Location | None = None
        """The innermost loop that it ends."""


@dataclass(frozen=True)
class Choices:
    """What is to be lifted."""

    lines: Collection[Line] = frozenset()
    """The tests, loops and lookups there."""
    counts: Collection[Line] = frozenset()
    """Where a call such as `split` gives a number of pieces that varies."""
    on_values: Collection[Line] = frozenset()
    """Those of the lines that read values, and not sizes alone."""
    varying: Collection[tuple[str, int]] = frozenset()
    """The results whose shape depends on values, each by its region and its position."""
    unlifted: Collection[Site] = frozenset()
    """The branches that stay decisions of Python."""


@dataclass(frozen=True)
class Region:
    location: Location
    ways: int
    """How many sides it has, or 0 for a loop."""
    path: Mapping[Site, int]
    """The side of each branch that it lies on."""


@dataclass
class Report:
    regions: dict[Site, Region] = field(default_factory=dict)
    failures: list[tuple[Site, Stuck]] = field(default_factory=list)
    """The branches that could not be lifted."""
    in_python: set[Site] = field(default_factory=set)
    """Where Python decided, or ran a turn, at least once."""
    around: dict[Hashable, tuple[Site, ...]] = field(default_factory=dict)
    """The regions around each torch call, by its name and site, outermost first."""
    counted: set[Line] = field(default_factory=set)
    """Where a count stayed in the graph."""
    repeated: set[Line] = field(default_factory=set)
    """Where that is the count of `[item] * count` or of `list(tensor)`."""
    taken: dict[Site, list[int]] = field(default_factory=lambda: defaultdict(list))
    """In a run that is not traced, the side that each visit took, or the turns that it ran."""
    endless: set[Site] = field(default_factory=set)
    """The loops that can be forced to run more turns than they would: `while` and `range`."""
    spreads: WeakSet[Any] = field(default_factory=WeakSet)
    """Those that are alive."""


class Run:
    def __init__(
        self, choices: Choices, report: Report, forced: Mapping[Site, int], names: dict[int, str]
    ) -> None:
        self.choices, self.report, self.forced, self._names = choices, report, forced, names
        """A branch in `forced` takes that side. A loop runs so many turns, or all it has."""
        self.is_traced = False
        """Whether regions are lifted. Otherwise they run as Python would run them."""
        self.is_rehearsal = False
        self.most_turns = 2**14
        """A loop that only a value ends, and that runs longer, is taken never to end."""
        self.open: list[tuple[Site, int | None]] = []
        """The regions that are being traced, each branch with its side."""
        self.broadcasts = False
        """Whether a number may be carried as a tensor of any shape, as a sum that starts as 0."""
        self.aliases = Aliases()
        self.serials = itertools.count()
        self.numbers = _Numbers(self)
        self.calls: Callable[[], AbstractContextManager[Any]] = nullcontext
        """Makes torch's functions take symbolic numbers and spreads."""
        self.gathered: Callable[[Sequence[Any]], list[Any]] = list
        """Stores the items of a list in sequences, up to the end of its last spread."""

    def is_wanted(self, site: Site) -> bool:
        return site.is_guard or any(line in self.choices.lines for line in site.lines)

    def lifts(self, site: Site, is_asked: bool = False) -> bool:
        """Return whether a site is to be lifted. One whose test is a tensor `is_asked` for."""
        is_wanted = self.is_traced and (is_asked or self.is_wanted(site))
        return is_wanted and site not in self.choices.unlifted

    def note_taken(self, site: Site, way: int) -> None:
        if not (self.is_traced or self.is_rehearsal):
            self.report.taken[site].append(way)

    def lifts_here(self) -> bool:
        return self.is_traced and running_line() in self.choices.lines

    @contextmanager
    def inside(self, site: Site, side: int | None = None) -> Iterator[None]:
        self.open.append((site, side))
        try:
            yield
        finally:
            self.open.pop()

    def note_lifted(self, site: Site, ways: int) -> None:
        known = self.report.regions.get(site)
        if known is None or known.ways < ways:
            path = {
                s: side
                for s, side in self.open
                if side is not None and s != site and not s.is_guard
            }
            self.report.regions[site] = Region(self.locate(), ways, path)

    def require_fresh(self, tensors: Iterable[Tensor]) -> None:
        if self.aliases.is_any_stale(tensors):
            raise Stuck("a tensor is read here that may have been written under another name")

    def locate(self) -> Location:
        return locate(model_frames(), self._names)

    def is_number(self, value: Any) -> bool:
        """Return whether this is a number that the graph computes."""
        return self.numbers.holds(value)

    def number(self, tensor: Tensor) -> Any:
        """Return the value of a tensor as a number that stays in the graph."""
        with self.calls_left_alone():
            return self.numbers.of(tensor.item(), tensor, is_size=False)

    def calls_left_alone(self) -> AbstractContextManager[None]:
        return replaced(self, "is_traced", False)

    def unwatched(self) -> AbstractContextManager[None]:
        """Inside, a stale tensor may be copied, since the copy is not the model's own read."""
        return replaced(self.aliases, "stale", set())

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Inside, regions run as in Python, and neither the trace nor the analysis sees that."""
        with (
            replaced(self, "is_rehearsal", True),
            self.calls_left_alone(),
            untraced(),
            without_modes(),
            self.calls(),
        ):
            yield


class _Numbers(SymbolicNumbers):
    """Numbers whose comparisons give tensors."""

    level = 1

    def __init__(self, run: Run) -> None:
        super().__init__(lambda condition, *_: condition.reshape(()))
        self._run = run

    def apply(self, function: Function, operands: Sequence[Any]) -> Any:
        if self._run.is_rehearsal:
            return function(*unwrapped(operands))
        return super().apply(function, operands)


def running_line() -> Line:
    frames = model_frames()
    return (frames[0].f_code.co_filename, frames[0].f_lineno) if frames else ("", 0)


def as_tensor(value: Any, dtype: torch.dtype) -> Tensor:
    """Return a tensor or a number, symbolic or not, as a tensor of that type."""
    value = value.trail.tensor if current().is_number(value) else value
    tensor = value if isinstance(value, Tensor) else torch.tensor(value, dtype=dtype)
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


running: ContextVar[Run] = ContextVar("run")
current = running.get
