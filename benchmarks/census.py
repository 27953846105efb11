"""Exports many real models, each in its own process, and prints what became of each.

python benchmarks/census.py torchvision timm transformers fastreid=PATH_OF_A_CHECKOUT
"""

import argparse
import faulthandler
import importlib
import multiprocessing
import os
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import census_cases

import onnxport
from onnxport.quiet import output_sent_to


def outcome(plugin: str, options: dict) -> str:
    with tempfile.TemporaryDirectory() as folder, output_sent_to():
        try:
            result = onnxport.run(plugin, output=Path(folder) / "model.onnx", **options)
        except onnxport.OnnxportError as error:
            return f"refused | | | {' '.join(str(error).split())}"
    assert result.verification is not None
    error = result.verification.largest_error
    return f"verified | {error:.0e} | {result.seconds:.0f} | {'; '.join(result.repairs)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="+", metavar="GROUP[=CHECKOUT]")
    parser.add_argument("--only", default="", help="a regular expression for the models' names")
    arguments = parser.parse_args()
    faulthandler.enable(os.dup(2))
    for module in ("onnxport.pipeline", "torchvision"):  # once, and not in each process
        importlib.import_module(module)
    print("| Model | Outcome | Error | Seconds | Repairs or reason |\n|---|---|---|---|---|")
    for group in arguments.groups:
        function, _, checkout = group.partition("=")
        cases = getattr(census_cases, function)(*([Path(checkout)] if checkout else []))
        for name, plugin, options in cases:
            if not re.search(arguments.only, name):
                continue
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                try:
                    row = pool.submit(outcome, plugin, options).result()
                except Exception as error:
                    row = f"crashed | | | {error!r}"
            print(f"| {function}: {name} | {row} |", flush=True)


if __name__ == "__main__":
    main()
