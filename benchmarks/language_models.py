"""A small chat model at each precision, beside onnxruntime-genai and llama.cpp.

    pip install onnxruntime-genai gguf
    micromamba create -p llama -c conda-forge 'llama.cpp=*=cpu*'
    python benchmarks/language_models.py wikitext-2/test.txt --llama llama/bin

A rate is 64 new tokens over the time for the prompt and for them. The tools take turns.
With --billion it measures only the memory for a random Llama of that size.
"""

import argparse
import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers
from export_memory import peak
from huggingface_hub import snapshot_download

import onnxport_runner
from onnxport_runner.decoder import Decoder
from onnxport_runner.session import open_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, NEW, JUDGED = (16, 1500), 64, 2048
THREADS = os.cpu_count()
RUN = ["-m", "onnxport", "run", "--plugin", "transformers", "--model"]
QUANTIZE = ["-m", "onnxport", "quantize", "float32.onnx"]
OURS = {
    "float32, --no-fuse": ("plain.onnx", [*RUN, MODEL, "--no-fuse"]),
    "float32": ("float32.onnx", [*RUN, MODEL]),
    "int4": ("int4.onnx", [*RUN, MODEL, "--precision", "int4"]),
    "int4, --max-perplexity 1.3": ("fast.onnx", [*QUANTIZE, "--max-perplexity", "1.3"]),
    "int8": ("int8.onnx", [*QUANTIZE, "--precision", "int8"]),
}
GGUF_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "o_proj": "attn_output",
    **{f"{letter}_proj": f"attn_{letter}" for letter in "qkv"},
    **{f"{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
}


def made(arguments: list[str], output: str, folder: Path) -> str:
    """Run Python unless the folder has the result of that, and return its time and memory."""
    note = folder / f"{output}.made"
    if not note.exists():
        memory, seconds = peak([*arguments, "-o", output], str(folder))
        note.write_text(f"{seconds:.0f} s, {memory / 1e9:.1f} GB")
    return note.read_text()


def perplexity(logits: np.ndarray, ids: list[int]) -> float:
    wanted = torch.tensor(ids[1:JUDGED])
    return math.exp(torch.nn.functional.cross_entropy(torch.tensor(logits), wanted))


def our_perplexity(path: Path, ids: list[int]) -> float:
    decoder, one = Decoder(open_file(path, [], THREADS, 1).network, 1), np.ones((1, 1), np.int64)
    return perplexity(np.concatenate([decoder.step(one * n, one) for n in ids[: JUDGED - 1]]), ids)


def our_timer(path: Path, tokenizer, ids: list[int]):
    lengths = {"max_new_tokens": NEW, "min_new_tokens": NEW}
    predict = onnxport_runner.load(path, threads=THREADS, raw=True, **lengths)
    texts = {count: tokenizer.decode(ids[:count]) for count in PROMPTS}
    return lambda count: seconds_of(lambda: predict(texts[count]))


def genai_perplexity(folder: Path, config, ids: list[int]) -> float:
    session, tokens = onnxruntime.InferenceSession(folder / "model.onnx"), [ids[: JUDGED - 1]]
    empty = np.zeros((1, config.num_key_value_heads, 0, config.head_dim), np.float32)
    feed = {value.name: empty for value in session.get_inputs()}
    feed |= {"input_ids": np.array(tokens), "attention_mask": np.ones_like(tokens)}
    return perplexity(session.run(["logits"], feed)[0][0], ids)


def genai_timer(folder: Path, ids: list[int]):
    import onnxruntime_genai as genai

    config, threads = genai.Config(str(folder)), {"intra_op_num_threads": THREADS}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": threads}}}))
    model = genai.Model(config)

    def generate(count: int) -> None:
        settings = genai.GeneratorParams(model)
        settings.set_search_options(min_length=count + NEW, max_length=count + NEW, do_sample=False)
        generator = genai.Generator(model, settings)
        generator.append_tokens(np.array(ids[:count]))
        while not generator.is_done():
            generator.generate_next_token()

    return lambda count: seconds_of(lambda: generate(count))


def write_gguf(tokenizer, path: Path) -> None:
    """Write the Llama in float32. conda-forge's llama.cpp comes without its converter."""
    import gguf

    model = transformers.AutoModel.from_pretrained(MODEL, dtype=torch.float32)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_add_bos_token(False)
    for name, weight in model.state_dict().items():
        *owners, kind, _ = name.split(".")
        if kind in ("q_proj", "k_proj"):
            # llama.cpp rotates neighbouring features, where transformers pairs the two halves.
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        block = f"blk.{owners[1]}." if owners else ""
        writer.add_tensor(f"{block}{GGUF_NAMES[kind]}.weight", weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama(tools: Path, tool: str, *arguments) -> subprocess.CompletedProcess:
    command = [tools / f"llama-{tool}", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, errors="replace", check=True)


def llama_perplexity(tools: Path, path: Path, text: Path) -> float:
    """By its own method, which scores the second half of each of two windows."""
    done = llama(tools, "perplexity", "-m", path, "-f", text, "-c", JUDGED // 2, "--chunks", 2)
    return float(re.findall(r"PPL = ([\d.]+)", done.stdout + done.stderr)[-1])


def llama_timer(tools: Path, path: Path):
    def timed(count: int) -> float:
        sizes = ["-p", 0, "-n", 0, "-pg", f"{count},{NEW}", "-r", 1, "-t", THREADS, "-o", "json"]
        return json.loads(llama(tools, "bench", "-m", path, *sizes).stdout)[0]["avg_ns"] / 1e9

    return timed


def seconds_of(call) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def compare(text: Path, tools: Path, rounds: int, folder: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    ids, rows = tokenizer(text.read_text()[:40000]).input_ids, {}
    making = {name: made(arguments, file, folder) for name, (file, arguments) in OURS.items()}
    source = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    builder = ["-m", "onnxruntime_genai.models.builder", "-p", "int4", "-e", "cpu", "-i", source]
    making["onnxruntime-genai, int4"] = made(builder, "genai", folder)

    exact = our_perplexity(folder / "float32.onnx", ids)
    for name, (file, _) in OURS.items():
        ratio = 1 if "float32" in name else our_perplexity(folder / file, ids) / exact
        rows[name] = folder / file, ratio, our_timer(folder / file, tokenizer, ids)
    genai, config = folder / "genai", transformers.AutoConfig.from_pretrained(MODEL)
    ratio = genai_perplexity(genai, config, ids) / exact
    rows["onnxruntime-genai, int4"] = genai / "model.onnx.data", ratio, genai_timer(genai, ids)
    write_gguf(tokenizer, whole := folder / "float32.gguf")
    its_exact = llama_perplexity(tools, whole, text)
    for kind in ("Q4_0", "Q4_K_M"):
        llama(tools, "quantize", whole, path := folder / f"{kind}.gguf", kind)
        ratio = llama_perplexity(tools, path, text) / its_exact
        rows[f"llama.cpp, {kind}"] = path, ratio, llama_timer(tools, path)

    times = {(name, count): [] for name in rows for count in PROMPTS}
    for _ in range(rounds):
        for name, count in times:
            times[name, count].append(rows[name][2](count))
    print(f"Perplexity in float32: {exact:.2f}, and by llama.cpp's method {its_exact:.2f}")
    print("| File | MB | Tokens a second: prompt of 16 | of 1,500 | Perplexity | Made in |")
    for name, (path, ratio, _) in rows.items():
        rates = [f"{NEW / statistics.median(times[name, count]):.1f}" for count in PROMPTS]
        cells = [name, f"{path.stat().st_size / 1e6:.0f}", *rates, f"{ratio:.3f}"]
        print("|", " | ".join([*cells, making.get(name, "")]), "|")


def billion(folder: Path) -> None:
    """Print the peak memory of an export and of int4, for a random Llama of 1.0e9 weights."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 15}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes, **heads)
    model = transformers.LlamaForCausalLM(config)
    print(f"{model.num_parameters() * 4 / 1e9:.2f} GB of weights")
    model.save_pretrained(folder / "llama")
    tokenizer.save_pretrained(folder / "llama")
    del model
    print("export:", made([*RUN, "llama"], "float32.onnx", folder), flush=True)
    print("int4:", made([*QUANTIZE, "--trials", "2"], "int4.onnx", folder))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path, nargs="?", help="the test set of WikiText-2")
    parser.add_argument("--llama", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="keep the files here, and use those it has")
    parser.add_argument("--billion", action="store_true")
    given = parser.parse_args()
    if not (given.billion or (given.text and given.llama)):
        sys.exit("Give the text and --llama.")
    with tempfile.TemporaryDirectory() as temporary:
        (work := (given.folder or Path(temporary)).absolute()).mkdir(exist_ok=True)
        billion(work) if given.billion else compare(given.text, given.llama, given.rounds, work)
