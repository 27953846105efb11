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
from onnxport import InputError, VerificationError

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
        assert "patch brought it in" in page.inner_text("#failure")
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
        assert f"{trials[1].scores[0].value:.4f}" in page.inner_text("#trade-off table")


def test_bad_input_is_reported_too():
    with pytest.raises(InputError):
        export(maps(), report="r.html", samples="nowhere")
    with opened("r.html") as page:
        assert "nowhere" in page.inner_text("#failure")
