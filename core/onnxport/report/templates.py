"""Fills the HTML templates, so that a user's text stays text in each of them."""

from __future__ import annotations

import base64
from collections.abc import Callable, Mapping
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from onnxport.report.text import printable
from onnxport.version import __version__


def filled(template: str, filters: Mapping[str, Callable[..., str]], **values: Any) -> str:
    """`template` is a path within the package. Each gets the filter `base64`, and `version`."""
    environment = Environment(
        loader=PackageLoader("onnxport", "."),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(filters, base64=lambda raw: base64.b64encode(raw).decode())
    return environment.get_template(template).render(**values, version=__version__)
