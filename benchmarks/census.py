"""Exports many real models with `onnxport batch`, and prints what became of each.

python benchmarks/census.py torchvision timm transformers fastreid=PATH_OF_A_CHECKOUT
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import census_cases
import verdicts


def row(model: dict) -> str:
    if model["status"] != "verified":
        return f"{model['status']} | | | | {reason(model)}"
    result = model["result"]
    error = result["verification"]["largest_error"]
    figures = f"{error:.0e} | {result['seconds']:.0f} | {answers_of(result)}"
    return f"verified | {figures} | {'; '.join(result['repairs'])}"


def answers_of(result: dict) -> str:
    if (answers := result.get("answers")) is None:
        return "no steps"
    return f"{answers['checked']} checked" if answers["checked"] else answers["not_checked"]


def target_row(model: dict, targets: list[str]) -> str:
    result = model.get("result") or {}
    checks = {check["target"]: check for check in result.get("targets", ())}
    cells = [checks[name]["verdict"] if name in checks else "" for name in targets]
    is_good = model["status"] == "verified"
    return " | ".join([*cells, "; ".join(result["repairs"]) if is_good else reason(model)])


def reason(model: dict) -> str:
    return " ".join(model["message"].split())


def save_verdicts(path: Path | None, models: list[dict]) -> None:
    verdicts.write(path, {model["name"]: verdicts.of_batch_model(model) for model in models})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the batch.")
    parser.add_argument("groups", nargs="+", metavar="GROUP[=CHECKOUT]")
    parser.add_argument("--only", default="", help="a regular expression for the models' names")
    parser.add_argument(
        "--keep", type=Path, help="a folder for the files, so that a run can resume"
    )
    parser.add_argument(
        "--target",
        action="append",
        default=[],
        help="adds a column for this target, and keeps to one model of each family",
    )
    verdicts.add_flag(parser)
    arguments, flags = parser.parse_known_args()
    models = []
    for group in arguments.groups:
        function, _, checkout = group.partition("=")
        cases = getattr(census_cases, function)(*([Path(checkout).resolve()] if checkout else []))
        models += [
            {"name": f"{function}/{name}", "plugin": plugin, "options": options}
            for name, plugin, options in cases
            if re.search(arguments.only, name)
            if not arguments.target or name in census_cases.ONE_OF_EACH_FAMILY
        ]
    with tempfile.TemporaryDirectory() as folder:
        zoo = Path(arguments.keep or folder) / "census.yaml"
        zoo.parent.mkdir(parents=True, exist_ok=True)
        for model in models:
            if arguments.target:
                model["options"] |= {"target": arguments.target}
            else:
                model["options"] |= census_cases.raw_samples(model, zoo.parent.absolute() / "raw")
        zoo.write_text(json.dumps({"format": 1, "models": models}, default=str))
        command = [sys.executable, "-m", "onnxport", "batch", zoo, "--json", *flags]
        told = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    save_verdicts(arguments.verdicts, told["models"])
    if targets := arguments.target:
        print(f"| Model | {' | '.join(targets)} | Repairs or reason |")
        print("|---" * (len(targets) + 2) + "|")
        for model in told["models"]:
            print(f"| {model['name']} | {target_row(model, targets)} |")
        return
    print(
        "| Model | Outcome | Error | Seconds | Answers | Repairs or reason |\n" + "|---" * 6 + "|"
    )
    for model in told["models"]:
        print(f"| {model['name']} | {row(model)} |")


if __name__ == "__main__":
    main()
