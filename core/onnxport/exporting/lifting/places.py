"""Finds the places that a turn or a side writes, and undoes its writes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from onnxport._torch.dispatch import version_of
from onnxport.building.model.places import ABSENT, entry, variable
from onnxport.building.model.snapshot import Snapshot, Write
from onnxport.exporting.lifting.marks import aside, become
from onnxport.exporting.lifting.run import Stuck, current


@dataclass(frozen=True)
class Place:
    """A variable, an attribute, an entry of a dict, the items of a list or a tensor's memory."""

    owner: Any = field(compare=False)
    key: Any
    name: str = field(compare=False)
    owner_id: int

    def get(self) -> Any:
        owner = self.owner
        if isinstance(owner, Tensor):
            with current().unwatched():
                return owner.clone()
        if isinstance(owner, list):
            return list(owner)
        return self._slot().get()

    def put(self, value: Any) -> None:
        if isinstance(self.owner, Tensor):
            become(self.owner, value)
        elif isinstance(self.owner, list):
            self.owner[:] = value
        else:
            self._slot().set(value)

    def _slot(self) -> Any:
        return (entry if isinstance(self.owner, dict) else variable)(self.owner, self.key)


State = Mapping[Place, Any]


def _place(owner: Any, key: Any, name: str) -> Place:
    return Place(owner, key, name, id(owner))


def variables_of(closures: Iterable[Callable[..., Any]]) -> list[Place]:
    return [
        _place(cell, "cell_contents", name)
        for closure in closures
        for name, cell in zip(closure.__code__.co_freevars, closure.__closure__ or (), strict=True)
    ]


class Places:
    """All that some closures can reach. The `dead` variables are not read after them."""

    def __init__(self, closures: Iterable[Callable[..., Any]], dead: Collection[Place]) -> None:
        holder, self._dead = nn.Module(), dead
        holder.closures = closures = list(closures)  # type: ignore[assignment]
        held = (variable.get() for variable in variables_of(closures))
        modules = (value for value in held if isinstance(value, nn.Module))
        holder.parts = nn.ModuleList(modules)
        with aside():
            self._snapshot = Snapshot(holder)
            # A write through a view is one to the tensor that owns the memory.
            owners = (t if t._base is None else t._base for t in self._snapshot.tensors)
            memory = [
                _place(t, None, "a tensor") for t in owners if not isinstance(t, nn.Parameter)
            ]
        self._saved = {place: place.get() for place in dict.fromkeys(memory)}
        self._versions = {place: version_of(place.owner) for place in self._saved}

    def changes(self) -> State:
        """Return what each place holds that was written since the start or the last `undo`."""
        with aside():
            writes = [
                w for w in self._snapshot.writes() if w.rebind or not isinstance(w.value, Tensor)
            ]
        places = [*map(_place_of, writes), *self._written()]
        return {place: place.get() for place in places if place not in self._dead}

    def undo(self) -> None:
        for place in self._written():
            place.put(self._saved[place])
            self._versions[place] = version_of(place.owner)
        with aside():
            self._snapshot.restore()

    def finish(self, results: State) -> None:
        put(results | dict.fromkeys(self._dead, ABSENT))  # type: ignore[operator]

    def _written(self) -> list[Place]:
        return [p for p, version in self._versions.items() if version_of(p.owner) != version]


def put(state: State) -> None:
    for place, value in state.items():
        place.put(value)


def _place_of(write: Write) -> Place:
    name = write.name.removeprefix("parts.").rpartition(".")[2]
    if write.rebind:
        return _place(*write.rebind.args, name)  # type: ignore[attr-defined, call-arg]
    if type(write.value) is not list:
        raise Stuck(f"it changes {name}, a {type(write.value).__name__}, which no graph can hold")
    return _place(write.value, None, name)
