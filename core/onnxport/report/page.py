"""The report as one page that needs no other file and no script."""

from __future__ import annotations

import base64
from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from onnxport.report import charts, text
from onnxport.report.picture import Picture
from onnxport.result import Result
from onnxport.version import __version__


def render(result: Result, pictures: Sequence[Picture]) -> str:
    environment = Environment(
        loader=PackageLoader("onnxport.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else text.printable(str(value)),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        size=text.size_text, base64=lambda png: base64.b64encode(png).decode()
    )
    layers, found = result.failure.layers if result.failure else [], result.approximation
    rows = text.rows_of(result)
    return environment.get_template("page.html").render(
        result=result,
        verdict=text.VERDICTS[result.status],
        rows=[row for row in rows if row[0] not in ("input", "output")],
        by_layer=charts.by_layer(layers) if layers else None,
        by_size=charts.by_size(found) if found and found.trials else None,
        by_speed=charts.by_speed(found) if found and found.trials else None,
        pictures=pictures,
        version=__version__,
    )
