"""Runs the manual's `sh` and `python` blocks, and holds its list of public names to the code."""

import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import skimage.data
import torch
import yaml
from PIL import Image

import onnxport
from helpers import interface

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def commands(page):
    return [line for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines()]


@pytest.fixture
def reader_s_files(net):
    Path("photos").mkdir()
    for index in range(24):
        photo = getattr(skimage.data, ("coffee", "rocket", "chelsea")[index % 3])()
        Image.fromarray(photo[index * 9 :, index * 9 :][:90, :90]).save(f"photos/{index}.jpg")
    Path("classes.txt").write_text("cat\ndog\ncup\nrocket\ntree\n")
    Path("runs/first").mkdir(parents=True)
    shutil.copy("best.pt", "runs/first/last.pt")


@pytest.mark.parametrize(
    "page", [page.name for page in sorted(DOCS.glob("*.md")) if commands(page.name)]
)
def test_the_commands_of_a_page_work_in_order(cli, reader_s_files, write, page):
    for block in blocks(page, "(?:python|yaml)"):
        named = re.match(r"# (\S+)\n", block)
        if named and f"--save-recipe {named[1]}" not in " ".join(commands(page)):
            write(named[1], block)
    for line in commands(page):
        if " batch " in line:  # it forks, and this process has threads
            done = subprocess.run([sys.executable, "-m", *line.split()], capture_output=True)
            code, out, err = done.returncode, done.stdout, done.stderr
        else:
            code, out, err = cli(line.removeprefix("onnxport"))
        assert code == 0 and out, (line, err)
    if page == "recipes.md":
        shown = blocks(page, "yaml")[0]
        assert yaml.safe_load(Path("recipes/net.yaml").read_text()) == yaml.safe_load(shown)
    if page == "plugins.md":
        runpy.run_path("test_mine.py")["test_the_plugins_keep_the_rules"]()
        write("no_hardswish.py", Path("no_hardswish.py").read_text().replace("/ 6", "/ 5"))
        assert (
            "Cause: a plugin's patch_for_export"
            in cli(commands(page)[1].removeprefix("onnxport"))[2]
        )


def test_the_readme_s_own_line_works(cli, net):
    (line,) = re.findall(
        r"^onnxport (run .*)", (DOCS.parent / "README.md").read_text(), re.MULTILINE
    )
    assert cli(line)[1].startswith("Verified")


def anchors(text):
    """The names that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    for page in (*DOCS.parent.glob("*.md"), *DOCS.glob("*.md")):
        for link in re.findall(r"\]\((?!https:)(\S+?)\)", page.read_text()):
            target, _, anchor = link.partition("#")
            path = page.parent / (target or page.name)
            assert path.exists(), (page, link)
            assert not anchor or anchor in anchors(path.read_text()), (page, link)


def test_the_readme_leads_to_every_page():
    linked = re.findall(r"\]\(docs/(\S+?\.md)", (DOCS.parent / "README.md").read_text())
    assert set(linked) == {page.name for page in DOCS.glob("*.md")}


def test_the_python_example_works(net):
    exec(blocks("usage.md", "python")[0], {"model": net, "example": torch.rand(1, 3, 32, 32)})
    assert Path("net.onnx").exists()


def test_the_notebook_example_works(net):
    images = torch.rand(8, 3, 32, 32) * torch.rand(8, 3, 1, 1)
    loader = torch.utils.data.DataLoader(list(zip(images, net(images).argmax(1), strict=True)), 4)
    names = {"model": net, "example": images[:1], "loader": loader, "names": list("abcde")}
    exec(blocks("python.md", "python")[0], names)
    assert [file.metrics["accuracy"] for file in names["found"].files] == [1, 1]


def test_the_example_of_nested_inputs_works():
    exec(blocks("inputs.md", "python")[0], {"__name__": "example"})
    assert interface("stream.onnx")["state.1"] == [2, "batch", 16]


def test_every_public_name_is_listed_and_importable():
    listed = (DOCS / "plugins.md").read_text().partition("## The public API")[2].partition("##")[0]
    assert set(re.findall(r"`(\w+)`", listed)) - {"onnxport"} == set(onnxport.__all__)
    assert all(hasattr(onnxport, name) for name in onnxport.__all__)
