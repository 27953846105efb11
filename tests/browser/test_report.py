"""The HTML report, as Chromium shows it."""

import base64
import io
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright
from torch import nn

from helpers import export
from onnxport import InputError, Result, VerificationError
from onnxport.report.page import render
from onnxport.result import Approximation, Failure, LayerError, Score, Trial

MARKUP = "</td><script>window.ran=1</script><img/src=x/onerror=window.ran=1>"


@contextmanager
def opened(path):
    browser = os.environ.get("CHROMIUM") or next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    assert browser, "Install Chromium, or set CHROMIUM to its path."
    with sync_playwright() as playwright:
        # Without the page's own policy, so that escaping alone is tested.
        page = playwright.chromium.launch(executable_path=browser).new_page(bypass_csp=True)
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(Path(path).resolve().as_uri())
        yield page
        assert [url for url in requests if not url.startswith("data:")] == [page.url]
        assert page.evaluate("window.ran") is None and not page.locator("script").count()
        assert page.evaluate("document.documentElement.scrollWidth <= window.innerWidth")


def maps():
    return nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 2, 3, padding=1))


def test_a_success_shows_the_interface_and_each_probe_with_names_as_text():
    result = export(maps(), report="r.HTML", output_names=[MARKUP])
    with opened("r.HTML") as page:
        assert page.inner_text("h1") == "Verified"
        assert f"{MARKUP}\tfloat32\t[batch, 2, 16, 16]" in page.inner_text("#tensors")
        assert page.locator("#probes tr").count() == len(result.verification.probes) + 1
        assert page.eval_on_selector_all("img", "all => all.map(i => i.naturalWidth)") == [256] * 3


def test_a_failure_charts_the_layers_and_pictures_where_the_outputs_differ(write):
    model = maps()
    model.add_module(MARKUP.replace(".", "-"), nn.Tanh())
    patch = """
        import onnxport, torch

        @onnxport.hookimpl
        def patch_for_export(model):
            corner = torch.zeros(16, 16)
            corner[:4, :4] = 0.5
            model[3].forward = lambda x: x.tanh() + corner
    """
    with pytest.raises(VerificationError):
        export(model, report="r.html", with_plugins=[write("wrong.py", patch)])
    with opened("r.html") as page:
        assert page.inner_text("h1") == "Rejected"
        assert "Cause: a plugin's patch" in page.inner_text("#failure")
        assert page.locator("#layers circle.good").count() == 3
        assert page.text_content("#layers .named").startswith("</td><script>")
        source = page.locator("img").nth(2).get_attribute("src")
    heat = np.asarray(Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))))[..., 0]
    assert heat[:64, :64].min() > 240 and heat[64:].max() < 40


def test_a_missed_gate_shows_the_trade_off():
    np.save("samples.npy", np.random.default_rng(0).standard_normal((40, 3, 16, 16)))
    with pytest.raises(VerificationError) as caught:
        export(maps(), report="r.html", precision="int8", samples="samples.npy", min_agreement=1)
    with opened("r.html") as page:
        trials = caught.value.result.approximation.trials
        assert page.locator("#trade-off circle.bad").count() == len(trials) == 2
        assert page.locator("#speed circle.bad").count() == 2
        assert f"{trials[1].scores[0].value:.4f}" in page.inner_text("#trade-off table")


# For each text of a chart, what it overlaps: the plot, a mark, another text or the chart's edge.
OVERLAPS = """svg => {
    const box = element => element.getBoundingClientRect();
    const meet = (a, b) =>
        a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
    const all = selector => [...svg.querySelectorAll(selector)];
    const grid = all(".grid").map(box), whole = box(svg);
    const plot = {
        left: grid[0].left, right: grid[0].right, top: grid.at(-1).top, bottom: grid[0].bottom
    };
    return all("text").flatMap(text => {
        const own = box(text);
        const found = all("text, circle").filter(other => other !== text && meet(own, box(other)));
        const faults = found.map(other => other.outerHTML);
        if (meet(own, plot)) faults.push("the plot");
        if (own.left < whole.left || own.right > whole.right) faults.push("a side");
        if (own.top < whole.top || own.bottom > whole.bottom) faults.push("the top or bottom");
        if (text.matches(".named") && own.left < plot.left - 1) faults.push("the axis");
        return faults.map(fault => `${text.textContent} overlaps ${fault}`);
    });
}"""


def diverging(name, first, count, error):
    layers = [LayerError(name, error if i >= first else 1e-7, i >= first) for i in range(count)]
    return Result("mine", failure=Failure("VerificationError", "Wrong.", "", layers=layers))


def approximated(required, *points):
    trials = [
        Trial("int8", ["conv"] * 12, size, [Score("y", "r2", value, required)], value >= required)
        for size, value in points
    ]
    found = Approximation("int8", None, False, "cpu", 8, 24, False, 53, [], 100, trials)
    return Result("mine", Path("model.onnx"), approximation=found)


def test_no_label_of_a_chart_covers_anything_or_is_cut_off():
    long_name = "backbone.stages.2.blocks.17.attention.projection_WWW (MultiheadAttention) " * 2
    results = [
        diverging(name, first, count, error)
        for name in ("fc", long_name, "模型" * 40)
        for first, count in ((0, 1), (0, 40), (19, 40), (20, 40), (1999, 2000))
        for error in (None, 1e-4)
    ]
    results += [
        approximated(0.99, (3, 0.985), (26, 0.9), (49, 0.9914)),
        approximated(0.999999, (26, -12345.678), (100, 1.0)),
        approximated(0.5, (2, 0.99)),
    ]
    Path("r.html").write_text("")
    with opened("r.html") as page:
        for result in results:
            page.set_content(render(result, []))
            assert page.eval_on_selector("svg", OVERLAPS) == []
            if result.failure:  # a long name is shortened, and the figure after it is not
                assert page.text_content(".named").endswith((": 1.0e-04", "in the file"))
            assert page.get_attribute(".leader", "x1") == page.get_attribute("[r='6']", "cx")


def test_bad_input_is_reported_too():
    with pytest.raises(InputError):
        export(maps(), report="r.html", samples="nowhere")
    with opened("r.html") as page:
        assert "nowhere" in page.inner_text("#failure")
