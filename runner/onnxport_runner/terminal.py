"""The command's side of generating: it prints a text as it comes, and holds a conversation."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress

from .chat import Chat
from .data import Answer
from .errors import BadFile
from .lines import json_line, printable, readable
from .text_stream import TextStream

_CLEAR = "/clear"


def tell(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def tell_remarks(name: str, answer: Answer) -> None:
    """Print an answer's error and notes to stderr."""
    if "error" in answer:
        tell(f"Error: {name}: {answer['error']}")
    for sentence in answer.get("notes", ()):
        tell(f"Note: {name}: {sentence}")


def print_as_it_comes(start: Callable[[], TextStream], name: str | None) -> Answer:
    """Print a text on one line behind its name, or without a name on as many lines as it has.

    Returns the answer, or else its error.
    """
    lead, escape = ("", readable) if name is None else (printable(f"{name}: "), printable)
    has_begun = False
    try:
        for piece in (stream := start()):
            print("" if has_begun else lead, escape(piece), sep="", end="", flush=True)
            has_begun = True
        if not has_begun:
            print(lead, flush=True)
        return stream.answer()
    except BadFile as error:
        return {"error": str(error)}
    finally:
        if has_begun:
            print(flush=True)


def converse(chat: Chat, as_json: bool) -> int:
    """Answer each line of stdin as the next message. Return 1 if one got no answer, and else 0."""
    has_failed = False
    for number, line in enumerate(_lines(), 1):
        if line.strip() == _CLEAR:
            chat.messages.clear()
        elif line.strip():
            answer = _answer(chat, line, f"message {number}", as_json)
            tell_remarks(f"message {number}", answer)
            if "error" in answer and chat.messages:
                tell(f"Note: That message is dropped. {_CLEAR} starts a new conversation.")
            has_failed |= "error" in answer
    return int(has_failed)


def _answer(chat: Chat, line: str, name: str, as_json: bool) -> Answer:
    try:
        if not as_json:
            return print_as_it_comes(lambda: chat.generate(line), None)
        answer = chat(line)
    except BadFile as error:
        answer = {"error": str(error)}
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
        return {"notes": ["The answer was interrupted, and this turn is dropped."]}
    print(json_line(name, answer), flush=True)
    return answer


def _lines() -> Iterator[str]:
    if hasattr(sys.stdin, "reconfigure"):
        sys.stdin.reconfigure(errors="surrogateescape")  # A bad line costs only its own answer.
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        yield from (line.rstrip("\r\n") for line in sys.stdin)
        return
    with suppress(ImportError):
        import readline  # noqa: F401  # It lets `input` edit and recall lines.
    tell(f"Ctrl-C stops an answer, {_CLEAR} starts anew, and Ctrl-D leaves.")
    with suppress(EOFError):
        while True:
            yield input("> ")
    print()
