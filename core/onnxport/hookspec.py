"""The hooks. An implementation takes only the arguments that it needs.

`options` is an instance of the plugin's own `Options` class. `context` is whatever `build_model`
put in `Model.context`. Import torch and the framework inside the hooks, so `--help` stays quick.
If a hook changes the working directory, it is changed back. Raise `InputError` for bad input.

Order. Implementations are called in the order of the plugins: the adapter, then each `--with`.
Those marked `@hookimpl(tryfirst=True)` come before the rest, and those marked `trylast=True` after
them, across all plugins. With `specname="post_process"` a function may have any name, and a plugin
may implement a hook several times.

Wrappers. A generator marked `wrapper=True` or `hookwrapper=True` runs around the implementations
of all plugins, and any plugin may wrap any hook. The first in the order above is the outermost.
It gets the hook's original arguments. Its `yield` gives a list that holds the hook's result, or is
empty if all implementations returned None. With `wrapper=True`, return that list or `[another]`.
With `hookwrapper=True`, `yield` gives a `pluggy.Result` of the list.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from collections.abc import Sequence
    from pathlib import Path

    from onnx import ModelProto
    from torch import nn

    from onnxport.options import Options
    from onnxport.spec import Folder, Model, Reference

hookspec = pluggy.HookspecMarker("onnxport")
hookimpl = pluggy.HookimplMarker("onnxport")


@hookspec
def list_parts(options: Options) -> Sequence[str] | Folder | None:
    """Name the parts of a model that has several, upstream ones first. Optional.

    Each is then built, exported and verified like a model of its own, and all are written into one
    folder. A part that has an input with the name of an output of the part before it is also tried
    on what that part's file really gives, and on those of its inputs that it shares by name.

    Return a `Folder` to choose the path of each file, and to add side files. If it has only one
    part, that is exported like any model of one file, and `build_model` gets None for `part`.

    Called once, before all else. Return None for a model that is one file.
    """


@hookspec
def build_model(options: Options, part: str | None) -> nn.Module | Model:
    """Return the trained model: tensors in, tensors out. Only the adapter implements it.

    This is the reference that the file is compared with, so whatever changes the meaning
    (softmax, normalization) belongs here. The core calls `eval()`. `part` is one of `list_parts`,
    or None.

    Called first, in the process of the run, with the random generators seeded. It must load
    `--weights` if that is given, or the run stops. It is called once, unless it loads them without
    `load_weights` and not all of the model's values are found in the file. Then the core calls it
    up to twice more, with another seed and with `options.weights` naming a missing file, and
    discards those models. Of several implementations all are called, and the first result is used.
    """
    raise NotImplementedError


@hookspec
def make_dummy_inputs(options: Options, model: nn.Module, context: Any) -> Any:
    """Describe the inputs, as `onnxport.export` takes them. Only the adapter implements it.

    Return one argument of `forward`, a tuple of them, a dict of them, or an `Inputs`. An entry of
    the dict goes to the parameter that has its name, and otherwise by position. Arguments may nest
    in dicts, lists, tuples and dataclasses. Each tensor, array or `Input` in them becomes an input
    of the file, and all else is a constant. A tensor's batch axis is found by running the model.

    Called once, after `build_model` and in the same process. `model` is not yet in eval mode. Of
    several implementations all are called, and the first result is used.
    """
    raise NotImplementedError


@hookspec
def patch_for_export(
    options: Options, model: nn.Module, context: Any, stack: ExitStack
) -> nn.Module | None:
    """Make the model exportable without changing what it computes. Optional.

    `model` is a fresh copy that shares the weights: replace its tensors, never write into them.
    Edit it or return another module, which the next implementation gets. Put any change outside
    the model on `stack`, which is closed before the reference runs again.

    Called several times, each time with a new copy: to analyze the model, for each attempt to
    export it, and to explain a failure. `verify` calls it too. A call may happen in a forked
    process, where whatever it stores in `context` or in globals is lost. So do the same thing on
    every call.
    """


@hookspec
def post_process(options: Options, onnx_model: ModelProto, context: Any) -> ModelProto | None:
    """Finish the optimized ONNX model, before it is verified. Optional.

    Edit it or return another, which the next implementation gets. Inputs and outputs may be
    renamed, but keep their number and order.

    Called in the process of the run, once for each candidate file, so several times if a candidate
    fails and another is tried. It comes before any conversion to fp16 or int8. `verify` does not
    call it.
    """


@hookspec
def infer_with_framework(
    options: Options, model: nn.Module, context: Any, path: Path
) -> Reference | None:
    """Run the framework's own inference on a raw file, from its decoding to its answer. Optional.

    The file's steps are compared with it, so use the framework's code and none of `Model.steps`.
    `model` is the unpatched one from `build_model`, in eval mode and with gradients off.

    Called in the process of the run, after the file is verified, once for each raw file among the
    samples that is checked. If it returns None or raises, that file's answer counts as not checked,
    and the run says so. Only a `VerificationError` fails the run. For a text, `path` holds a JSON
    list of it, or of its pair. Of several implementations all are called, and the first result is
    used.
    """


@hookspec
def import_framework(options: Options | None) -> str | None:
    """Import what `build_model` will, and return the framework's name and version. Optional.

    A run does not call this, and only the adapter's implementation is ever called. `batch` calls it
    in its own process, once for each job, before it forks, so that its jobs share the imports;
    import nothing that another job might need otherwise. `doctor` calls it in a child process, with
    None for `options`, and shows the `fix` of an `InputError`.
    """
