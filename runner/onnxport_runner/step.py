"""What all kinds of step have in common."""

from __future__ import annotations

import inspect
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

from .data import Data, Limit
from .settings import Between, replaced

Role = Literal["decode", "change", "infer", "answer"]

Side = Annotated[int, Between(1, 2**14)]
SideOrNone = Annotated[int, Between(0, 2**14)]
"""0 leaves the side free."""
Count = Annotated[int, Between(1, 2**12)]
Index = Annotated[int, Between(0, 2**24)]
AxisIndex = Annotated[int, Between(-8, 7)]
_TABLES = ("tokenizer", "fill_changes", "filters", "templates", "control_tokens")
"""Settings that are too long to show."""
HELP = "help"


def adjustable(help: str) -> dict[str, str]:
    """Return the metadata of a field that is also a keyword of `load` and a flag of the command."""
    return {HELP: help}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Step:
    """Subclass it as a frozen dataclass whose fields are the settings.

    Their annotations are checked as a file is loaded. The first line of the docstring is what
    `onnxport inspect` says about the step.
    """

    kind: ClassVar[str]
    role: ClassVar[Role] = "change"
    keeps_size: ClassVar[bool] = False
    """Whether a row comes out with at least as many values as it went in with."""

    source: str = ""
    """The part of the framework that this step stands for. It changes nothing."""

    def apply(self, data: Data) -> None:
        raise NotImplementedError

    def adjusted(self, given: Mapping[str, Any]) -> Self:
        """Return the step with a user's values for its adjustable settings."""
        return replaced(self, given)

    @property
    def warning(self) -> str:
        """A sentence for whoever loads the file, if there is something that they should know."""
        return ""

    def input_limit(self, output_limit: Limit | None) -> Limit | None:
        """Return the limit on this step's input that follows from the one on its output."""
        return output_limit if self.keeps_size else None

    def to_dict(self) -> dict[str, Any]:
        settings = asdict(self)
        source = settings.pop("source")
        return {"kind": self.kind, **settings, **({"source": source} if source else {})}

    def describe(self) -> str:
        settings = [
            f"{name} {_in_words(name, value)}"
            for name, value in self.to_dict().items()
            if name not in ("kind", "source")
        ]
        summary = (inspect.getdoc(self) or "").partition("\n")[0].rstrip(".")
        return f"{summary}: {', '.join(settings)}." if settings else f"{summary}."


def _in_words(name: str, value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return f"of {len(text):,} characters" if name in _TABLES and text else text


@dataclass(frozen=True, kw_only=True)
class Decoder(Step):
    """The first step, which reads `data.source`."""

    role: ClassVar[Role] = "decode"
    suffixes: ClassVar[tuple[str, ...]] = ()
    """Of the files that are taken from a folder. The first is the most usual."""
