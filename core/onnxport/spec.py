"""What a plugin tells the core about a model and its inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

if TYPE_CHECKING:
    import numpy as np
    from torch import nn

Array: TypeAlias = "np.ndarray[Any, Any]"
Feed: TypeAlias = "Sequence[Array]"
Sizes: TypeAlias = dict[str, int]
Measure: TypeAlias = Literal["top1", "cosine", "dice", "channel_dice", "r2"]


@dataclass(frozen=True)
class Axis:
    """A named axis. Inputs that use the same name always have the same size there.

    `size` is a typical size. An axis with `dynamic=False` keeps that size unless the user makes
    it dynamic with `--dynamic NAME`.

    `past + tokens` is an axis whose size is always the sum of those two. Each of them must also
    stand alone in some input.
    """

    name: str
    size: int = 1
    _: KW_ONLY
    min: int = 1
    max: int | None = None
    multiple: int = 1
    dynamic: bool = True
    terms: tuple[Axis, ...] = field(default=(), repr=False)
    """The axes of which this one is the sum. `+` sets them."""

    def __add__(self, other: Axis) -> Axis:
        if not isinstance(other, Axis):
            return NotImplemented
        terms = (*(self.terms or [self]), *(other.terms or [other]))
        return Axis(
            " + ".join(term.name if term.dynamic else str(term.size) for term in terms),
            self.size + other.size,
            dynamic=self.dynamic or other.dynamic,
            terms=terms,
        )


@dataclass(frozen=True, kw_only=True)
class Pixels:
    """How a decoded image, RGB from 0 to 255, becomes an input: `(image - mean) / std`.

    `mean` and `std` are in the model's own order of channels. "crop" keeps the aspect and takes
    `crop_share` of the centre; "pad" keeps it and fills the right and bottom with the mean;
    "letterbox" keeps it, resizes with OpenCV, and fills all sides with a grey of 114.
    """

    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    bgr: bool = False
    resize: Literal["stretch", "crop", "pad", "letterbox"] = "stretch"
    crop_share: float = 1.0
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    channel_axis: int = 1


@dataclass(frozen=True)
class Input:
    """One input tensor.

    `range` holds the lowest and highest value, both included. Without it, floats are drawn
    around zero and integers stay inside the embedding table that reads them. A `padding_mask`
    is 1 on real positions and 0 on the padding at the end of its last axis, and is never empty.
    `pixels` marks an image, which lets users give image files and `--input-format`.
    """

    shape: Sequence[int | Axis]
    dtype: str = "float32"
    _: KW_ONLY
    range: tuple[float, float] | None = None
    padding_mask: bool = False
    pixels: Pixels | None = None


@dataclass(frozen=True)
class Inputs:
    """Inputs that need more than a description of each.

    `sampler(drawn, rng)` gets an array per input, drawn independently at the sizes wanted, and
    returns those that must change to make them consistent. `read_sample(path)` turns a file of
    `--samples` that is not .npy or .npz into samples, or returns None if it cannot read that kind.
    To both, an input inside a dict or a list is known by its name in the file, such as `state.0`.

    With `find_batch`, the batch axis of each `Input` that has no `Axis` is found by running the
    model, as it is for a tensor.
    """

    inputs: Mapping[str, Any]
    _: KW_ONLY
    sampler: Callable[[dict[str, Array], np.random.Generator], Mapping[str, Array]] | None = None
    read_sample: Callable[[Path], Iterable[Mapping[str, Array]] | None] | None = None
    find_batch: bool = False


@dataclass(frozen=True)
class Model:
    """A module, and what the core cannot learn by running it.

    `outputs` names the first outputs. As a mapping, it also names axes that follow no input axis:
    `{"edges": {0: "num_edges"}}`. `constants` are keyword arguments for `forward`. `metadata` is
    stored in the file for its consumers. `measure` is the task's accuracy metric: it compares the
    first output on samples, also for `--precision`. `context` is passed to the later hooks.
    `untrained` names parameters that are still random, which is an error if inference uses one.

    `steps` lead from a raw file to the answer, each as a dict with a `kind` and its settings; see
    docs/steps.md. For an input that has `pixels`, those before `run` end in RGB from 0 to 255 with
    the channels last, and the core adds the rest. It also adds them all, if `run` comes first.
    `labels` name the classes of the first output, and make them the answer if there are no steps.
    With `generates_samples`, the answers are checked on generated raw files if the user gives none.
    `unused_hooks` names those of `patch_for_export` and `infer_with_framework` that the adapter
    implements, but not for this model. The run then goes as if it lacked them.
    `origin` goes into the result's `weights`, and its `source`, `revision` and `sha256` into the
    record.
    """

    module: nn.Module
    _: KW_ONLY
    outputs: Sequence[str] | Mapping[str, Mapping[int, str]] = ()
    constants: Mapping[str, Any] = field(default_factory=dict)
    metadata: Mapping[str, Any] = field(default_factory=dict)
    measure: Measure | None = None
    context: Any = None
    untrained: Sequence[str] = ()
    steps: Sequence[Mapping[str, Any]] = ()
    labels: Sequence[str] | Mapping[int, str] = ()
    generates_samples: bool = False
    unused_hooks: Sequence[str] = ()
    origin: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Folder:
    """A folder in the layout that other tools expect, which `list_parts` may ask for.

    `parts` maps the name of each part to the path of its ONNX file in the folder, upstream parts
    first. Give each `--precision` paths of its own, and the runs then share the folder. They must
    agree on `identity`: any text that changes with the model. Only its hash is stored.

    `side_files` gets the paths of all ONNX files and data files that the folder will hold. It
    returns the contents of each other file, by its path. It is called before the export, and again
    for the writing. The contents are written as they are, so keep private text out of them.

    With `data_suffix`, the weights of a file over 2 GB get that file's name and this suffix.
    """

    parts: Mapping[str, str]
    _: KW_ONLY
    identity: str
    side_files: Callable[[Sequence[str]], Mapping[str, bytes]] = lambda paths: {}
    data_suffix: str = ""


@dataclass(frozen=True)
class Reference:
    """What the framework's own inference made of one raw file.

    `inputs` is what the model got as its first input: all views of the file, or the whole volume
    if a window slides over it. `answer` has the keys of the runner's answer to compare. Generated
    `tokens` are compared as far as they go, alone and in a padded batch. If they end early,
    `unstopped_tokens` are those that come with the stop tokens banned, which test more steps.
    `stages` are the values after some steps, keyed by those steps' `source` and in the runner's
    layout. They are compared too, and tell which step is the first to differ. `caveat` is a
    sentence for the record, if this inference is not quite the one that the user's config asks for.

    `max_new_tokens` is the limit under which the tokens were generated, if the steps have another.
    A model that samples gives the `tokens` of greedy decoding, and some `draws`: each is the tokens
    so far, the network's scores for the next, and the probabilities that it was drawn with.
    `variants` pair settings that the runner's user may give, such as `prompt_name`, with a function
    that makes the reference for those. They are compared on the first few files that have any.
    """

    inputs: Array
    answer: Mapping[str, Any]
    stages: Mapping[str, Array] = field(default_factory=dict)
    caveat: str = ""
    unstopped_tokens: Sequence[int] = ()
    max_new_tokens: int = 0
    draws: Sequence[tuple[Array, Array, Array]] = ()
    variants: Sequence[tuple[Mapping[str, Any], Callable[[], Reference]]] = ()
