"""The page, in real headless Chromium."""

import shutil

import pytest
import torch
from playwright.sync_api import sync_playwright
from torch import nn
from torch.utils.data import TensorDataset

from probelight import ExplanationMonitor, ShortcutDetector, load_history
from probelight.output.report.cli import main
from tests.monitor.test_faults import warned
from tests.shortcuts.test_shortcuts import Fixed, mark, scenes
from tests.support.training import Classifier, Images, Model, fit, loader

HOSTILE = ["</script><b>cat", 'a|b "$x$"', "{{ 7 * 7 }}", "猫"]


@pytest.fixture
def opened(tmp_path):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if chromium is None:
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page, problems = browser.new_page(), []
        page.on(
            "request", lambda request: problems.extend([request.url] * (not request.url.startswith(("file:", "data:"))))
        )
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: problems.append(message.text))

        def open_report(*runs):
            main(["report", *runs, "-o", "out/report.html"])
            page.goto((tmp_path / "out/report.html").as_uri())
            return page

        yield open_report
        assert problems == []


def train(folder, epochs=2, seed=0):
    data = Images(seed=seed)
    data.classes = HOSTILE
    fit(ExplanationMonitor(probe=8, save_dir=folder), val=loader(data), max_epochs=epochs)


def test_slider_opacity_and_filters(opened):
    train("run")
    page = opened("run")
    rows, first = page.locator("tr.sample"), page.locator("tr.sample td:nth-child(5)").first
    assert page.locator("#when").inner_text() == "Epoch 1, step 7"
    latest = first.screenshot()
    page.locator("#epoch").fill("0")
    assert page.locator("#when").inner_text() == "Before training"
    earliest = first.screenshot()
    page.locator("#opacity").fill("0")
    assert len({latest, earliest, first.screenshot()}) == 3
    assert first.screenshot() == page.locator("tr.sample td:nth-child(2)").first.screenshot()

    found = load_history("run")[0].attributions["shap"]
    headings = page.locator("th").all_inner_texts()
    assert headings[3] == "gradcam\nfor the prediction"
    assert headings[5].startswith("shap\nfaithfulness")
    shows_prediction = page.locator("tr.sample:has(td:nth-child(4) .tile)")
    assert shows_prediction.all_inner_texts() == page.locator("tr.sample:has(.mistake)").all_inner_texts()
    page.locator("#mistakes").check()
    assert rows.count() == (found.label != found.prediction).sum() < 8
    page.locator("#mistakes").uncheck()
    assert page.locator("#class option").all_inner_texts() == ["all", *HOSTILE]
    page.locator("#class").select_option(HOSTILE[0])
    assert [HOSTILE[0] in text for text in rows.all_inner_texts()] == [True, True]
    assert page.locator("main b").count() == 0
    assert len(page.locator("figure:has-text('xai/shap/gini') polyline").get_attribute("points").split()) == 3


@pytest.mark.parametrize("seed", [0, 1], ids=["same probe", "other probe"])
def test_two_runs_side_by_side(opened, seed):
    train("first")
    train("second", epochs=3, seed=seed)
    page = opened("first", "second")
    assert page.locator("#differ").is_visible() == bool(seed)
    assert page.locator("#samples tr").first.inner_text().split("\t") == [
        "first: Epoch 1, step 7",
        "second: Epoch 2, step 11",
    ]
    assert page.locator("tr.sample").first.locator("td").count() == 11 + seed


def test_findings_are_shown_whatever_the_order_of_the_callbacks(opened):
    data = loader(scenes(), 100)
    with warned("predictions depend"):
        fit(ExplanationMonitor(save_dir="run"), ShortcutDetector(), model=Fixed(mark), train=data, val=data)
    page = opened("run")
    page.get_by_text("predictions depend on the region").click()
    assert page.locator("details img").evaluate("image => image.naturalWidth") > 500


def test_text_and_private_runs(opened):
    net = Model(lambda m, ids: m.words(ids).sum(1), words=nn.Embedding(4, 4))
    data = loader(TensorDataset(torch.randint(4, (20, 5)), torch.arange(20) % 4))
    fit(ExplanationMonitor(tokenizer=HOSTILE, save_dir="text"), model=Classifier(net), train=data, val=data)
    found = load_history("text")[-1].attributions["shap"]
    assert opened("text").locator("tr.sample .tile").count() == 16 * 2 + (found.label != found.prediction).sum()
    fit(ExplanationMonitor(save_dir="private", private=True))
    assert opened("private").locator("#nothing").inner_text() == "No maps were saved for this run."


def test_a_wrong_folder_gets_one_line(capsys):
    with pytest.raises(SystemExit, match="1"):
        main(["report", "nowhere"])
    assert capsys.readouterr().err.startswith("probelight: nowhere holds no history")
