import pickle

import numpy as np
import onnx
import pytest

from onnxport.runtimes.onnx_runtime import OnnxRuntime
from onnxport.runtimes.protocol import CannotLoad, InferenceFailed, active


def model_of(body):
    text = f'<ir_version: 8, opset_import: ["": 17]> g (float[N] x) => (float[N] y) {{ {body} }}'
    return onnx.parser.parse_model(text).SerializeToString()


def test_a_runtime_holds_a_file_only_while_it_is_active():
    runtime = OnnxRuntime()
    with active(runtime, model_of("y = Neg(x)")):
        assert runtime.infer([np.float32([1, -2])])[0].tolist() == [-1, 2]
        with pytest.raises(InferenceFailed, match="type"):
            runtime.infer([np.int64([1])])
    assert pickle.loads(pickle.dumps(runtime)) == OnnxRuntime()


def test_an_unknown_operator_is_named():
    with pytest.raises(CannotLoad, match="NoSuchOp"):
        OnnxRuntime().activate(model_of("y = NoSuchOp(x)"))
