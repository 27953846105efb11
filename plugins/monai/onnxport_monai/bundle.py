"""A bundle's network, weights and preprocessing, from its own config."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc import locate
from typing import Any

from monai.bundle import ConfigParser
from monai.networks import nets
from torch import nn

import onnxport
from onnxport import InputError
from onnxport_monai import bundle_files, bundle_metadata, compatibility, workflow
from onnxport_monai.options import Options
from onnxport_monai.source import Source
from onnxport_monai.weights import load_weights

_USUAL_IDS: list[str] = ["network", "net", "model"]


def load(options: Options) -> Source:
    assert options.bundle is not None
    files = bundle_files.open_bundle(options.bundle, options.bundle_config)
    config = onnxport.read_settings(files.config)
    network_id = _network_ids(config, options.network_id)[0]
    with compatibility.building(f"The bundle's {network_id}", options):
        # `scripts` is imported only if the network needs it, as it often requires more packages.
        sys.path.insert(0, str(files.root))
        parser = _parser(config, files.root, onnxport.parse_assignments(options.override))
        network = parser.get_parsed_content(network_id)
    if not isinstance(network, nn.Module):
        raise InputError(
            f"The bundle's {network_id} is not a torch.nn.Module.", "Choose one with --network-id."
        )
    if not options.random_weights:
        load_weights(network, options, options.weights or _weights(parser, files.root, network_id))
    data_format = bundle_metadata.data_format(onnxport.read_settings(files.metadata), network_id)
    steps, read = _steps(parser), _reader(parser)
    inputs = bundle_metadata.inputs(data_format, network, options.size)
    inputs = bundle_metadata.scaled(inputs, steps, read)
    is_fixed = not (options.dynamic_spatial or options.dynamic)
    if options.override:
        onnxport.notice(
            "The labels and channel names are the bundle's, whatever --override changed."
        )
    outputs: dict[str, Any] = data_format.get("outputs") or {"pred": {}}
    output, described = next(iter(outputs.items()))
    parts = workflow.build(parser, options)
    if is_fixed:
        workflow.fit_to_size(parts, next(iter(inputs.values())).size)
    return Source(
        network,
        inputs,
        output,
        is_segmentation="segmentation" in str(described.get("format", "segmentation")),
        metadata=bundle_metadata.for_consumers(data_format, inputs, steps, read, is_fixed),
        workflow=parts,
        described_output=described,
        files=files,
    )


def chosen_networks(options: Options) -> list[str]:
    assert options.bundle is not None
    files = bundle_files.open_bundle(options.bundle, options.bundle_config)
    networks = _network_ids(onnxport.read_settings(files.config), options.network_id)
    if len(networks) > 1 and options.weights:
        raise InputError(
            f"--weights is for one network, and not for {', '.join(networks)}.",
            "Choose one with --network-id.",
        )
    return networks


def _network_ids(config: dict[str, Any], chosen: str | None) -> list[str]:
    networks = [key for key in config if key.endswith("_def")]
    networks = networks or [key for key in _USUAL_IDS if key in config][:1]
    usual = ["network_def"] if "network_def" in networks or not networks else networks
    wanted = list(dict.fromkeys(name.strip() for name in chosen.split(","))) if chosen else usual
    if absent := [name for name in wanted if name not in config]:
        raise InputError(
            f"The bundle has no {absent[0]}.",
            f"Choose its network with --network-id: {', '.join(networks or config)}.",
        )
    return wanted


def _parser(config: dict[str, Any], root: Path, overrides: dict[str, Any]) -> Any:
    parser = ConfigParser(config)
    for key, value in {"bundle_root": str(root), **overrides}.items():
        parent = re.sub(r"(#|::)?\w+$", "", key)
        # A new argument of a component is fine; a new top-level key is a typo.
        if key != "bundle_root" and (parent or key) not in parser:
            raise InputError(f"--override {key}: the bundle's config has no {parent or key}.")
        parser[key] = value
    parser.config = _on_the_cpu(parser.config)
    for component in _components(parser.config):
        if (target := _target(component["_target_"])) is not None:
            arguments = compatibility.current_arguments(target, component)
            arguments = onnxport.unquote_numbers(target, arguments)
            component.clear()
            component.update(arguments)
    return parser


def _on_the_cpu(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _on_the_cpu(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_on_the_cpu, value))
    if isinstance(value, str):
        return re.sub(r"""(^|['"])cuda(:\d+)?(?=$|['"])""", r"\1cpu", value).replace(".cuda()", "")
    return value


def _components(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict) and isinstance(value.get("_target_"), str):
        yield value
    children = list(value.values()) if isinstance(value, dict) else value
    for item in children if isinstance(children, list) else []:
        yield from _components(item)


def _target(name: str) -> Any:
    """The class, if it is one of MONAI's networks. Others are not imported until needed."""
    is_from_monai = "." not in name or name.startswith("monai.networks")
    return (getattr(nets, name, None) or locate(name)) if is_from_monai else None


def _reader(parser: Any) -> Callable[[Any], Any]:
    """Resolves a plain value of the config, or gives None where that fails."""

    def read(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(read, value))
        if not isinstance(value, str) or not value.startswith(("@", "$")):
            return value
        with contextlib.suppress(Exception):
            return ConfigParser(parser.config | {"wanted": value}).get_parsed_content("wanted")
        return None

    return read


def _steps(parser: Any) -> list[dict[str, Any]]:
    """The components that say how an image is prepared and cut into patches."""
    found = _components(
        _expanded([f"@{key}" for key in ("preprocessing", "inferer")], parser.config)
    )
    read = _reader(parser)
    return [step for step in found if str(read(step.get("_disabled_"))).lower() != "true"]


def _expanded(value: Any, config: dict[str, Any], depth: int = 4) -> Any:
    """Replace references to lists of transforms, as in `$@first + @second`, by those lists."""
    if isinstance(value, dict):
        return {**value, "transforms": _expanded(value.get("transforms", []), config, depth)}
    if isinstance(value, list):
        return [_expanded(item, config, depth) for item in value]
    names = re.findall(r"@(\w+)", value) if isinstance(value, str) and depth else []
    return [_expanded(config[name], config, depth - 1) for name in names if name in config]


def _weights(parser: Any, root: Path, network_id: str) -> Path:
    stem = network_id.removesuffix("_def")
    named = [parser.config.get(f"load_{stem}_path")]
    if stem in _USUAL_IDS:
        loaders = (c for c in _components(parser.config) if "CheckpointLoader" in c["_target_"])
        named += [*(loader.get("load_path") for loader in loaders), "models/model.pt"]
    found = filter(None, map(_reader(parser), [*named, f"models/model_{stem}.pt"]))
    path = root / next(found)
    if not path.exists():
        raise InputError(
            f"The bundle has no weights at {path}.",
            "Download them, pass --weights FILE, or try the network with --random-weights.",
        )
    return path
