"""Answers the messages of `external.py` with the ONNX Runtime of the environment that runs it.

That may have Python 3.8, and has no onnxport.
"""

from __future__ import annotations

import json
import os
import sys
import time
from typing import Any

import numpy as np
import onnxruntime


def load(path: str, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def main() -> None:
    # The runtime prints some errors, and they must not land among the answers.
    requests, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    session: Any = None
    for line in requests:
        message = json.loads(line)
        inputs = {
            part["name"]: np.frombuffer(requests.read(part["bytes"]), part["dtype"]).reshape(
                part["shape"]
            )
            for part in message["tensors"]
        }
        reply: dict[str, Any] = {"version": onnxruntime.__version__}
        outputs = []
        try:
            if message["call"] == "run":
                started = time.perf_counter()
                outputs = session.run(message["outputs"], inputs)
                reply["seconds"] = time.perf_counter() - started
            elif message["call"] == "load":
                session = load(message["path"], message["threads"])
            else:
                session = None
            reply["tensors"] = [
                {"dtype": array.dtype.name, "shape": array.shape, "bytes": array.nbytes}
                for array in outputs
            ]
        except Exception as error:
            reply, outputs = {"error": str(error)}, []
        answers.write(json.dumps(reply).encode() + b"\n")
        answers.writelines(array.tobytes() for array in outputs)
        answers.flush()


if __name__ == "__main__":
    main()
