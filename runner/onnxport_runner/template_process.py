"""The program that renders chat templates. `templates.py` starts it and talks to it.

Jinja's sandbox keeps a template from Python's insides, but not from `9 ** 9 ** 9` or from doubling
a string in a loop. Only a process of its own can be stopped in those. It reads a line of JSON for
each request, answers with one, and imports nothing of the runner.
"""

from __future__ import annotations

import faulthandler
import json
import sys
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

SECONDS = 5
MEGABYTES = 512
CHARACTERS = 2**22


class _Refusal(Exception):
    """The template's own objection to the messages."""


def _raise_exception(message: str) -> NoReturn:
    raise _Refusal(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Write plain JSON. Jinja's own filter sorts the keys and escapes for HTML."""
    style = {"indent": indent, "separators": separators, "sort_keys": sort_keys}
    return json.dumps(value, ensure_ascii=ensure_ascii, **style)


@lru_cache(8)
def _compiled(source: str) -> Any:
    from jinja2 import ext, nodes, sandbox, utils

    class Generation(ext.Extension):
        """Takes the tag that marks the assistant's words for training, and keeps its body."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))

    class Namespace(utils.Namespace):
        """Takes no private names, through which a template could plant a hook for a filter."""

        def __init__(self, /, *given: Any, **named: Any) -> None:
            super().__init__()
            for name, value in dict(*given, **named).items():
                self[name] = value

        def __setitem__(self, name: str, value: Any) -> None:
            if str(name).startswith("_"):
                raise sandbox.SecurityError(f"a namespace may not hold {name}")
            super().__setitem__(name, value)

    def make_dict(*given: Any, **named: Any) -> dict[Any, Any]:
        """Stand in for the class, whose subscripts lead to other types."""
        return dict(*given, **named)

    vars(make_dict)["fromkeys"] = dict.fromkeys
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = _tojson
    environment.globals |= {
        "dict": make_dict,
        "namespace": Namespace,
        "raise_exception": _raise_exception,
        "strftime_now": _strftime_now,
    }
    return environment.from_string(source)


def _reply(source: str, variables: dict[str, Any]) -> dict[str, str]:
    pieces, size = [], 0
    try:
        for piece in _compiled(source).generate(variables):
            if (size := size + len(piece)) > CHARACTERS:
                return {"error": f"writes more than {CHARACTERS:,} characters"}
            pieces.append(piece)
    except _Refusal as error:
        return {"error": f"refuses the messages: {str(error)[:300]}"}
    except MemoryError:
        return {"error": f"needs more than {MEGABYTES} MB"}
    except Exception as error:
        return {"error": f"fails: {str(error)[:300]}"}
    return {"text": "".join(pieces)}


def _serve() -> None:
    # Windows has no such limit, and macOS may refuse it.
    with suppress(ImportError, ValueError, OSError):
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (MEGABYTES * 2**20,) * 2)
    for line in sys.stdin.buffer:
        # This timer needs no lock of the interpreter, so it also ends one long multiplication.
        faulthandler.dump_traceback_later(SECONDS, exit=True)
        reply = json.dumps(_reply(*json.loads(line)))
        faulthandler.cancel_dump_traceback_later()
        print(reply, flush=True)


if __name__ == "__main__":
    sys.path[:] = sys.argv[1:]
    _serve()
