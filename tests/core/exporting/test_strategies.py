import onnxport
from onnxport.exporting.protocol import Failure, UnsupportedOperator
from onnxport.exporting.strategies import StrategyQueue


def order(options, allow_tracing=True, fail=lambda strategy: Failure(strategy, None, False)):
    queue, tried = StrategyQueue(options, allow_tracing, allow_capture=True), []
    while strategy := queue.take():
        tried.append(str(strategy))
        queue.add_retries(fail(strategy))
    return tried


def test_the_cheapest_strategy_comes_first_and_dropping_the_rewrites_last():
    assert order(onnxport.Options(), fail=lambda strategy: Failure(strategy, None, True)) == [
        "torchscript at opset 17",
        "dynamo at opset 18",
        "dynamo (strict) at opset 18",
        "torchscript at opset 17, without rewrites",
    ]


def test_a_model_that_a_trace_would_freeze_is_never_traced():
    assert all(name.startswith("dynamo") for name in order(onnxport.Options(), allow_tracing=False))


def test_another_opset_than_the_required_one_is_tried_only_at_the_end():
    def needs_14(strategy):
        return Failure(strategy, UnsupportedOperator("tril", 14), False)

    opsets = [name[-2:] for name in order(onnxport.Options(opset=11), fail=needs_14)]
    assert opsets == ["11", "11", "11", "14", "18", "18"]
