"""The hooks. An implementation takes only the arguments that it needs.

`options` is an instance of the plugin's own `Options` class. `context` is whatever `build_model`
put in `Model.context`. Import torch and the framework inside the hooks, so `--help` stays quick.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch import Tensor, nn

    from onnxport.options import Options
    from onnxport.spec import Input, Inputs, Model

hookspec = pluggy.HookspecMarker("onnxport")
hookimpl = pluggy.HookimplMarker("onnxport")


@hookspec
def build_model(options: Options) -> nn.Module | Model:
    """Return the trained model: tensors in, tensors out. Called first, once, on the adapter.

    This is the reference that the file is compared with, so whatever changes the meaning
    (softmax, normalization) belongs here. The core calls `eval()`.
    """
    raise NotImplementedError


@hookspec
def make_dummy_inputs(
    options: Options, model: nn.Module, context: Any
) -> Inputs | Mapping[str, Input | Tensor] | Sequence[Input | Tensor] | Input | Tensor:
    """Describe the inputs. Called once, on the adapter.

    An input goes to the parameter of `forward` that has its name, and otherwise by position.
    The first axis of a plain tensor is taken as a dynamic batch.
    """
    raise NotImplementedError


@hookspec
def patch_for_export(
    options: Options, model: nn.Module, context: Any, stack: ExitStack
) -> nn.Module | None:
    """Make the model exportable without changing what it computes. Optional.

    `model` is a fresh copy that shares the weights: replace its tensors, never write into them.
    Edit it or return another module, which the next plugin gets. Put any change outside the model
    on `stack`, which closes before the reference runs. Called again for each attempt to export,
    on the adapter and then on each `--with` plugin in order.
    """


@hookspec
def post_process(options: Options, onnx_model: ModelProto, context: Any) -> ModelProto | None:
    """Finish the optimized ONNX model, before it is verified. Optional.

    Edit it or return another, which the next plugin gets. Inputs and outputs may be renamed,
    but keep their number and order. Called in the same order as `patch_for_export`.
    """


@hookspec
def import_framework(options: Options | None) -> str | None:
    """Import what `build_model` will, and return the framework's name and version. Optional.

    A run does not call this. `batch` does, before it forks, so that its jobs share the imports;
    import nothing that another job might need otherwise. `doctor` does, with None for `options`,
    and shows the `fix` of an `InputError`.
    """
