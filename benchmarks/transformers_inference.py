"""Times one tool from a raw input to the answer, for transformers_speed.py.

Its arguments are the tool, the model's name, the path to load, and a file for the result.
"""

import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

TOKENS, REPEATS = 48, 7
PROMPT = (
    "translate English to German: " + "The old bridge over the river was closed for a year. " * 6
)
SENTENCES = [f"Sentence {n} says that " + "the old bridge is closed, " * (n % 4) for n in range(64)]
SOUND = (np.sin(np.arange(80_000) ** 1.3 / 50) / 3).astype(np.float32)


def with_onnxport(model: str, path: str) -> Callable[[], int]:
    """Like the others, it gives a function that returns how many sentences or tokens it made."""
    from dataclasses import replace

    import onnxport_runner

    predict = onnxport_runner.load(path)
    if "MiniLM" in model:
        return lambda: len([predict(sentence) for sentence in SENTENCES])
    lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    predict._pipeline = predict._pipeline.calling(replace(predict._pipeline.inference, **lengths))
    return lambda: len(predict(SOUND if "whisper" in model else PROMPT)["tokens"])


def with_optimum(model: str, path: str) -> Callable[[], int]:
    import onnxruntime
    import transformers
    from optimum import onnxruntime as classes

    if "MiniLM" not in model:
        return generating(
            getattr(classes, f"ORTModel{kind_of(model)}").from_pretrained(path), model
        )
    # This file has the pooling inside, and its fastest use is a bare session.
    session = onnxruntime.InferenceSession(f"{path}/model.onnx")
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)

    def embed(sentence: str) -> list:
        tokens = tokenizer(sentence, return_tensors="np")
        return session.run(None, {value.name: tokens[value.name] for value in session.get_inputs()})

    return lambda: len([embed(sentence) for sentence in SENTENCES])


def with_pytorch(model: str, path: str) -> Callable[[], int]:
    import transformers
    from sentence_transformers import SentenceTransformer

    if "MiniLM" in model:
        encoder = SentenceTransformer(path, device="cpu")
        return lambda: len([encoder.encode(sentence) for sentence in SENTENCES])
    return generating(
        getattr(transformers, f"AutoModel{kind_of(model)}").from_pretrained(path), model
    )


def kind_of(model: str) -> str:
    if "whisper" in model:
        return "ForSpeechSeq2Seq"
    return "ForSeq2SeqLM" if "t5" in model else "ForCausalLM"


def generating(loaded, model: str) -> Callable[[], int]:
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(model)

    def generate() -> int:
        raw = {"audio": SOUND, "sampling_rate": 16000} if "whisper" in model else {"text": PROMPT}
        inputs = processor(**raw, return_tensors="pt")
        tokens = loaded.generate(**inputs, min_new_tokens=TOKENS, max_new_tokens=TOKENS)
        processor.batch_decode(tokens)
        return TOKENS

    return generate


def main() -> None:
    tool, model, path, result = sys.argv[1:]
    work = {"onnxport": with_onnxport, "optimum": with_optimum, "pytorch": with_pytorch}[tool]
    run, rates = work(model, path), []
    for _ in range(REPEATS):
        started = time.perf_counter()
        rates.append(run() / (time.perf_counter() - started))
    Path(result).write_text(str(statistics.median(rates)))


if __name__ == "__main__":
    main()
