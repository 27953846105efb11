"""Optimizer passes that misbehave. They run in the optimizer's own process."""

import os

import numpy as np
from onnx import numpy_helper


def raises(model):
    raise RuntimeError("no")


def kills(model):
    os.abort()


def bloats(model):
    model.graph.initializer.append(numpy_helper.from_array(np.zeros(2**20, np.float32), "extra"))
    return model


def freezes(model):
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 2
    return model


def changes(model):
    next(node for node in model.graph.node if node.op_type == "Relu").op_type = "Abs"
    return model
