import re
import shlex

import pytest

from onnxport import Options
from onnxport.options import flag_of

ADAPTER = """
    from pathlib import Path
    from typing import Annotated, ClassVar

    import onnxport

    class Options(onnxport.Options):
        aliases: ClassVar[dict[str, str]] = {{"--out_file": "output", "--net": "model"}}
        {declared}

        model: Annotated[str, onnxport.Flag("positional")]
        config: Path
        gpus: int = 1

    @onnxport.hookimpl
    def build_model(): ...

    @onnxport.hookimpl
    def make_dummy_inputs(): ...
"""
EXTRA = """
    import onnxport

    class Options(onnxport.Options):
        LEGACY_FLAGS = ("--old",)
        HELP_EXAMPLE = "--example x"

        old: bool = False
        example: str = ""
        legacy_flags: str = ""

    @onnxport.hookimpl
    def post_process(): ...
"""


def sections(cli, line, flag="--help-all"):
    code, out, err = cli(f"{line} {flag}")
    assert code == 0, err
    _, *parts = re.split(r"^(\S.*):\n", out, flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def flags_in(section):
    return re.findall(r"^  (?:-\w, )?(--[\w-]+)", section, re.MULTILINE)


def example(page):
    assert list(page)[-1] == "Example"
    return shlex.split(page["Example"].replace("\\\n", ""))


@pytest.mark.parametrize("command", ["run", "verify", "bench"])
@pytest.mark.parametrize(
    "plugin",
    ["", "generic", "transformers", "fastreid", "monai", "mmaction", "mmocr", "ultralytics"],
)
def test_help_fits_a_screen(cli, monkeypatch, command, plugin):
    monkeypatch.setenv("COLUMNS", "80")
    code, out, _ = cli(f"{command} {plugin and '--plugin'} {plugin} --help")
    listing = out.partition("Example:")[0].splitlines()
    assert code == 0 and len(out.splitlines()) <= 40 and max(map(len, listing)) <= 80
    assert "--help-all" in out


def test_help_has_the_common_options_and_a_plugin_s_first_and_required_ones(cli, write):
    fields = "; ".join(f"early_{number}: int = 0" for number in range(8))
    write("my.py", ADAPTER.format(declared=fields))
    page = sections(cli, "run --plugin my.py", "--help")
    assert flags_in(page["Options of the plugin my"])[7:] == ["--early-7", "--config"]
    assert {"--weights", "--output", "--dynamic"} <= set(flags_in(page["Common options"]))
    assert "--gpus" in page["Example"].partition("--help-all")[2]


def test_each_option_is_in_one_short_group(cli):
    page = sections(cli, "run")
    listed = [flag for text in page.values() for flag in flags_in(text)]
    assert len(listed) == len(set(listed))
    assert set(listed) >= {"--plugin", "--json", *map(flag_of, Options.model_fields)}
    assert max(len(flags_in(text)) for text in page.values()) <= 10
    assert "--min-agreement" in page["Precision"] and "--no-verify" in page["Verification"]


def test_verify_and_bench_leave_out_what_they_do_not_use(cli):
    verify, bench = sections(cli, "verify"), sections(cli, "bench")
    assert not {"Precision", "Timing"} & set(verify) and "--samples" in verify["Verification"]
    assert "--batches" in bench["Timing"] and "--samples" not in bench["Verification"]


@pytest.mark.parametrize("plugin", ["", "--plugin generic"])
def test_the_examples_work(cli, net, plugin):
    for command, more in (("run", []), ("verify", []), ("bench", ["--seconds", "0"])):
        words = example(sections(cli, f"{command} {plugin}"))
        code, _, err = cli("", *words[1:], *more)
        assert (words[:2], code) == (["onnxport", command], 0), err


def test_a_plugin_that_declares_nothing_gets_a_group_and_an_example(cli, write):
    write("my.py", ADAPTER.format(declared=""))
    page = sections(cli, "run --plugin my.py")
    assert flags_in(page["Options of the plugin my"]) == ["--config", "--gpus"]
    assert "MODEL" in page["Options of the plugin my"]
    assert "--output, --out-file" in page["Files to write"]
    wanted = "onnxport run --plugin my.py MODEL --config PATH --weights best.pt -o model.onnx"
    assert example(page) == wanted.split()


def test_each_plugin_s_old_flags_are_apart_and_their_examples_are_joined(cli, write):
    declared = 'LEGACY_FLAGS = ("--out_file", "--gpus"); HELP_EXAMPLE = "r50 --config a.yml"'
    write("my.py", ADAPTER.format(declared=declared))
    write("extra.py", EXTRA)
    page = sections(cli, "run --plugin my.py --with extra.py")
    old = page["Flags of the script that my replaces"]
    assert flags_in(old) == ["--out-file", "--gpus"] and "The same as --output." in old
    assert "--out-file" not in page["Files to write"]
    assert flags_in(page["Options of the plugin my"]) == ["--config"]
    assert flags_in(page["Options of the plugin extra"]) == ["--example", "--legacy-flags"]
    assert flags_in(page["Flags of the script that extra replaces"]) == ["--old"]
    wanted = "--plugin my.py r50 --config a.yml --with extra.py --example x -o model.onnx"
    assert example(page)[2:] == wanted.split()


def test_a_misspelt_old_flag_is_named(cli, write):
    write("my.py", ADAPTER.format(declared='LEGACY_FLAGS = ("--gpu",)'))
    code, _, err = cli("run --plugin my.py --help")
    assert code == 2 and "Did you mean --gpus?" in err
