"""Reads text with an exported MMOCR recognizer, using ONNX Runtime and NumPy alone.

    onnxport run --plugin mmocr --config CONFIG --checkpoint FILE --with-preprocessing -o ocr.onnx
    python examples/read_text.py ocr.onnx lines.npy

The array holds images of text lines as [batch, channels, height, width], 0 to 255, in the size and
colour order that the file's metadata gives.
"""

import json
import sys

import numpy as np
import onnxruntime


def read_text(path: str, images: np.ndarray, valid_widths: np.ndarray | None = None) -> list[str]:
    """`valid_widths` says where the padding on the right of each image starts."""
    session = onnxruntime.InferenceSession(path)
    metadata = session.get_modelmeta().custom_metadata_map
    characters, decoding = json.loads(metadata["dictionary"]), json.loads(metadata["decoding"])
    width = images.shape[3]
    if valid_widths is None:
        valid_widths = np.full(len(images), width, np.int64)
    values = {"images": images.astype(np.float32), "valid_widths": valid_widths}
    (probabilities,) = session.run(None, {i.name: values[i.name] for i in session.get_inputs()})

    texts = []
    for steps, valid in zip(probabilities.argmax(-1), valid_widths, strict=True):
        if decoding["method"] == "ctc":
            # Drop the steps over the padding, and then merge repeated characters.
            steps = steps[: int(np.ceil(len(steps) * valid / width))]
            steps = steps[np.diff(steps, prepend=-1) != 0]
        elif decoding["end"] in steps:
            steps = steps[: list(steps).index(decoding["end"])]
        texts.append("".join(characters[step] for step in steps if step not in decoding["ignore"]))
    return texts


if __name__ == "__main__":
    print("\n".join(read_text(sys.argv[1], np.load(sys.argv[2]))))
