"""pluggy's options for a hook, across the plugins of a run."""

from types import ModuleType

import onnx
import pytest
from torch import nn

from onnxport import ExportError, InputError, Options, hookimpl
from onnxport.host.discovery import Plugin
from onnxport.host.host import Host


def plugin(name, **hooks):
    module = ModuleType(name)
    vars(module).update(hooks)
    return Plugin(name, module)


def adapter(**hooks):
    usual = {"build_model": lambda: nn.ReLU(), "make_dummy_inputs": lambda: None}
    return plugin("adapter", **{name: hookimpl(hook) for name, hook in usual.items()} | hooks)


def appending(letter, **options):
    """Returns a new model, so that a result which is not passed on shows."""

    @hookimpl(**options)
    def post_process(onnx_model):
        return onnx.ModelProto(doc_string=onnx_model.doc_string + letter)

    return post_process


def wrapping(letter, **options):
    @hookimpl(wrapper=True, **options)
    def post_process():
        (model,) = yield
        return [onnx.ModelProto(doc_string=f"{letter}({model.doc_string})")]

    return post_process


def processed(first, *hooks):
    others = [plugin(f"addon{index}", post_process=hook) for index, hook in enumerate(hooks)]
    return Host(first, others).post_process(Options(), onnx.ModelProto(), None).doc_string


def test_tryfirst_and_trylast_order_all_plugins():
    first = adapter(post_process=appending("a", trylast=True))
    others = appending("b"), appending("c", tryfirst=True), appending("d", trylast=True)
    assert processed(first, *others, appending("e")) == "cbead"


def test_wrappers_surround_all_plugins():
    first = adapter(post_process=wrapping("v"))
    others = appending("a"), wrapping("w", tryfirst=True), appending("b"), wrapping("x")
    assert processed(first, *others) == "w(v(x(ab)))"


def test_an_old_style_wrapper_can_replace_the_result():
    @hookimpl(hookwrapper=True)
    def post_process():
        outcome = yield
        outcome.force_result([onnx.ModelProto(doc_string=outcome.get_result()[0].doc_string * 2)])

    assert processed(adapter(post_process=appending("a")), post_process, appending("b")) == "abab"


def test_one_plugin_may_implement_and_wrap_a_hook_under_other_names():
    first = adapter(
        post_process=appending("a"),
        finish=appending("b", specname="post_process", trylast=True),
        around=wrapping("w", specname="post_process"),
    )
    assert processed(first) == "w(ab)"


def test_any_plugin_may_wrap_build_model():
    @hookimpl(wrapper=True)
    def build_model():
        (model,) = yield
        return [nn.Sequential(model)]

    built = Host(adapter(), [plugin("addon", build_model=build_model)]).build_model(Options())
    assert isinstance(built.module[0], nn.ReLU)


def failing():
    return hookimpl(lambda: 1 / 0)


def test_a_wrapper_sees_the_original_exception():
    @hookimpl(wrapper=True)
    def post_process():
        try:
            return (yield)
        except ZeroDivisionError:
            return [onnx.ModelProto(doc_string="caught")]

    assert processed(adapter(post_process=failing()), post_process) == "caught"


def test_a_failure_names_the_plugin_that_raised_it():
    with pytest.raises(ExportError, match="plugin addon1 failed in post_process: ZeroDiv"):
        processed(adapter(), wrapping("w"), failing())
    with pytest.raises(ExportError, match="plugin addon0 failed in post_process: ValueError"):
        processed(adapter(), wrapping("w"))


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"wrapper": True}, "addon0 gave NoneType, not a list"),
        ({}, "addon0 yields, but is not marked as a wrapper"),
        ({"wrapper": True, "hookwrapper": True}, "addon0 is broken(?s:.*)either wrapper=True"),
    ],
)
def test_a_faulty_wrapper_is_named(options, says):
    @hookimpl(**options)
    def post_process():
        yield

    with pytest.raises(InputError, match=says):
        processed(adapter(), post_process)
