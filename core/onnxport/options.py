"""The options of a run. Flags, help and keyword arguments all derive from these fields."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, ValidationError, field_validator

from onnxport._support.arguments import parse_assignments
from onnxport.errors import InputError, did_you_mean
from onnxport.spec import Measure

DEFAULT_OPSET = 17
INT8_OPSET = 13
"""The first opset with per-channel quantization."""


@dataclass(frozen=True)
class Flag:
    """How a field is typed on the command line: `Annotated[list[int], Flag("many")]`.

    "positional" has no flag; "many" takes several values (`--shape 1 3 8`); "rest" takes the
    rest of the line. Any boolean also takes a value (`--multigpu False`), and any list repeats.
    """

    style: Literal["positional", "many", "rest"]


Words = Annotated[list[str], Flag("many")]


class Options(BaseModel):
    """The options of a run. A plugin subclasses this as `Options`, and adds fields.

    To change a core default, declare the field again with the same type. `aliases` maps more
    flags to fields. Override `output_path` to derive the file's name.

    `--help` shows a plugin's first eight fields, each with the first sentence of its description,
    and `--help-all` shows all.

    Two optional class attributes shape the help. They are in capitals to stay clear of fields.
    """

    model_config = ConfigDict(extra="forbid", protected_namespaces=(), coerce_numbers_to_str=True)
    aliases: ClassVar[dict[str, str]] = {}
    HELP_EXAMPLE: ClassVar[str] = ""
    """The flags that name a typical model, such as "--config net.yaml --weights best.pt"."""
    LEGACY_FLAGS: ClassVar[tuple[str, ...]] = ()
    """The flags and aliases that are only there for the script that the plugin replaces."""
    _given: dict[str, Any] = PrivateAttr(default_factory=dict)
    """What the user set, without what a plugin's validators derived from it."""

    output: Path = Field(Path("model.onnx"), description="The ONNX file. Its folder is created.")
    opset: int = Field(
        DEFAULT_OPSET,
        ge=7,
        description="The opset to write. If unset, it is raised when the model needs a newer one.",
    )
    dynamic: list[str] = Field(
        [],
        description="Make an axis dynamic, as in 2=height. The full form is "
        "[INPUT:]AXIS[=NAME][,MIN..MAX][,multiple=N], where AXIS is an index or a name: "
        "2=height,multiple=32 or batch,1..16. Repeatable.",
    )
    static: bool = Field(False, description="Fix every axis that --dynamic does not name.")
    weights: Path | None = Field(None, description="The checkpoint.")
    weights_key: str | None = Field(
        None, description="The key of the state dict, if the checkpoint holds several."
    )
    ignore_weights: Words = Field(
        [], description="Patterns of checkpoint keys to leave out, such as 'aux_head.*'."
    )
    trust_pickle: bool = Field(False, description="Let the checkpoint run code as it loads.")
    random_weights: bool = Field(False, description="Use random weights, with no checkpoint.")
    input_names: Words = Field([], description="New names for the inputs, in order.")
    output_names: Words = Field([], description="New names for the outputs that are kept.")
    outputs: Words = Field([], description="Keep only these outputs, by name or index.")
    samples: Path | None = Field(
        None,
        description="Real inputs to check with: a file or a folder. They may be .npy, .npz, or "
        "raw files such as images.",
    )
    pixels: Words = Field(
        [],
        description="How an image becomes the input, such as imagenet. Give imagenet, 0..1, -1..1, "
        "0..255, or mean=R,G,B std=R,G,B out of 255; then any of bgr, crop=0.875, pad, bicubic.",
    )
    input_format: Literal["model", "uint8-nhwc"] = Field(
        "model", description="uint8-nhwc takes decoded RGB images and preprocesses in the graph."
    )
    end_to_end: bool = Field(
        False,
        description="Put the steps in the file, which then takes decoded images of any size and "
        "returns boxes, class scores or embeddings.",
    )
    precision: Literal["fp32", "fp16", "int8", "int4"] = Field(
        "fp32",
        description="Make a smaller file. It must pass an accuracy gate on held-out samples. int4 "
        "is for language models.",
    )
    quantization: Literal["auto", "static", "dynamic", "weights"] = Field(
        "auto",
        description="For int8. auto is static for convolutional models, and weights for language "
        "models.",
    )
    symmetric: bool = Field(False, description="Signed, symmetric int8, as TensorRT requires.")
    measure: Measure | None = Field(None, description="The accuracy metric, if not the plugin's.")
    min_agreement: float | None = Field(
        None, gt=0, le=1, description="The lowest value of --measure that passes the gate."
    )
    max_perplexity: float = Field(
        1.05,
        gt=1,
        le=100,
        description="For a language model, the highest perplexity that passes the gate, over "
        "float32's. A higher one gives a smaller and faster file.",
    )
    held_out: Path | None = Field(
        None, description="Samples for the gate's figures. Default: half of --samples."
    )
    data: Path | None = Field(
        None, description="Labelled data, as onnxport eval reads it. The gate is then its metric."
    )
    max_drop: float = Field(
        0.01, ge=0, le=1, description="How much worse than float32 the metric on --data may be."
    )
    trials: int = Field(12, ge=1, le=100, description="The most candidate files to try.")
    device: str = Field(
        "cpu", pattern=r"^(cpu|cuda(:\d+)?)$", description="Where the model runs: cpu or cuda."
    )
    provider: str = Field(
        "cpu", description="The ONNX Runtime provider that runs the file, such as cuda."
    )
    exporter: Literal["auto", "torchscript", "dynamo"] = Field(
        "auto", description="auto tries the fastest first, and the next if that fails."
    )
    optimize: bool = Field(True, description="Fold constants and fuse layers.")
    fuse: bool = Field(
        True,
        description="Use ONNX Runtime's own operators for attention where they are faster. "
        "--no-fuse and any --target keep it in standard ONNX.",
    )
    verify: bool = Field(True, description="Compare the file with the model.")
    seed: int = Field(0, ge=0, lt=2**32, description="Seeds the test inputs and random weights.")
    clobber: bool = Field(True, description="Replace an ONNX file at the output's path.")
    tolerance: float | None = Field(
        None,
        gt=0,
        lt=1,
        description="Allowed error, as a fraction of how much the output varies across inputs. "
        "Recorded in the file.",
    )
    accept: list[str] = Field(
        [],
        description="FILE:LINE where tracing may turn a value into a constant. Recorded in the "
        "file.",
    )
    custom_ops: list[Path] = Field([], description="A library of ONNX Runtime operators.")
    target: list[str] = Field(
        [],
        description="The runtime that you ship, such as openvino. The file is checked there, and "
        "repaired for it. The others are opencv, web, web-wasm, onnxruntime==1.17 and tensorrt. "
        "Repeatable.",
    )
    forbid_op: Words = Field([], description="ONNX operators that your runtime lacks.")
    keep_failed: Path | None = Field(None, description="Keep a rejected file here, marked as such.")
    triton: Path | None = Field(None, description="Also write into this Triton model repository.")
    report: Path | None = Field(
        None, description="Write the result as .json or .html. A failure is reported too."
    )
    save_recipe: Path | None = Field(None, description="Save this run as YAML, for --recipe.")

    def output_path(self) -> Path:
        return self.output

    @field_validator("input_names", "output_names", "outputs", "forbid_op")
    @classmethod
    def _split_commas(cls, words: list[str]) -> list[str]:
        return [part.strip() for word in words for part in word.split(",") if part.strip()]

    @field_validator("target")
    @classmethod
    def _each_once(cls, names: list[str]) -> list[str]:
        words = ",".join(names).lower().replace(" ", "").split(",") if names else []
        if "" in words:
            raise ValueError("a name is empty.")
        return list(dict.fromkeys(words))

    @classmethod
    def _parse(cls, values: dict[str, Any]) -> Self:
        """Validate what the user gave, with errors that name the flag."""
        given: dict[str, Any] = {}
        for key, value in values.items():
            if (name := field_named(cls, key)) is None:
                raise InputError(f"There is no option {key}.", nearest_option(cls, key))
            if value is not None:
                given[name] = as_typed(cls, name, value)
        try:
            options = cls(**given)
        except ValidationError as error:
            raise InputError("\n".join(map(cls._describe, error.errors()))) from None
        options._given = given
        return options

    def _as_given(self) -> dict[str, Any]:
        """Return the options that were set, as JSON."""
        return json.loads(json.dumps(self.model_dump(include=self.model_fields_set), default=str))

    @classmethod
    def _describe(cls, problem: Any) -> str:
        reason = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:
            return reason
        name = problem["loc"][0]
        flag = name.upper() if style_of(cls, name) == "positional" else flag_of(name)
        if problem["type"] == "missing":
            return f"{flag} is required. {cls.model_fields[name].description or ''}".strip()
        return f"{flag} {problem['input']}: {reason}"


def field_named(options: type[Options], key: object) -> str | None:
    """Return the field that a flag's name or an alias stands for, with `-` or `_`, or None."""
    name = str(key).replace("-", "_")
    aliases = options.aliases.items()
    renamed = {flag.lstrip("-").replace("-", "_"): field for flag, field in aliases}
    name = renamed.get(name, name)
    return name if name in options.model_fields else None


def nearest_option(options: type[Options], key: object) -> str:
    return did_you_mean(str(key), options.model_fields).strip()


def as_typed(options: type[Options], name: str, value: Any) -> Any:
    """Convert a value from a recipe or a keyword to the form that its flag would give.

    Those may hold a single value for a list, a mapping for KEY=VALUE pairs, or a list for a shape.
    """
    annotation = options.model_fields[name].annotation
    if get_origin(annotation) is not list:
        is_shape = isinstance(value, list) and annotation in (str, str | None)
        return str(value) if is_shape else value
    if isinstance(value, Mapping) and style_of(options, name) == "rest":
        value = [part for pair in value.items() for part in pair]
    elif isinstance(value, Mapping):
        value = [f"{key}={_literal(item)}" for key, item in value.items()]
    items = list(value) if isinstance(value, list | tuple) else [value]
    if annotation != list[str]:
        return items
    # pydantic turns numbers into text by itself, but not these.
    return [str(item) if isinstance(item, list | bool | Path) else item for item in items]


def _literal(value: Any) -> str:
    """Write a value so that `parse_assignments` reads it back.

    Text gets quotes only where it would be read as something else, such as "10". Without them, a
    recipe can still recognize a path in it.
    """
    is_bare = isinstance(value, str) and parse_assignments([f"x={value}"])["x"] == value
    return value if is_bare else repr(value)


def value_types(annotation: Any) -> list[Any]:
    """Return an annotation's innermost types: `list[Path] | None` has `Path` and `NoneType`."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return value_types(arguments[0])
    if origin is PathLike:
        return [origin]
    if origin is Literal or not arguments:
        return [annotation]
    return [inner for argument in arguments for inner in value_types(argument)]


def holds_paths(options: type[Options], name: str) -> bool:
    kinds = value_types(options.model_fields[name].annotation)
    return any(isinstance(kind, type) and issubclass(kind, PathLike) for kind in kinds)


def is_html(report: Path) -> bool:
    return report.suffix.lower() in (".html", ".htm")


def first_opset(options: Options) -> int:
    return max(options.opset, INT8_OPSET) if options.precision == "int8" else options.opset


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def style_of(options: type[Options], name: str) -> str | None:
    markers = options.model_fields[name].metadata
    return next((marker.style for marker in markers if isinstance(marker, Flag)), None)
