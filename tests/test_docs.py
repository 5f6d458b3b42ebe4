"""The manual's code runs, and what it names exists."""

import inspect
import re
from functools import partial
from pathlib import Path

import hydra.utils
import lightning.pytorch as pl
import pytest
import yaml

import probelight
from probelight.lightning.options import SharedOptions
from probelight.methods.registry import BY_NAME as METHODS
from probelight.metrics.summary import BY_NAME as STATISTICS
from probelight.views.registry import BY_NAME as VIEWS
from tests.support.training import Classifier, Images, loader, validate

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def text_of(name):
    return PAGES[name].read_text()


def own_arguments(callback):
    return inspect.signature(callback).parameters.keys() - SharedOptions.__annotations__


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


# Today's programs, and those of each release's manual.
PROGRAMS = {
    code: page.name
    for page in [*ROOT.glob("tests/release/stored/*/manual.md"), *PAGES.values()]
    for code in blocks(page, "python")
}


@pytest.mark.parametrize("code", PROGRAMS, ids=PROGRAMS.get)
def test_code_runs(code, caplog):
    images, labels = Images()[::12]
    scope = {"Trainer": partial(pl.Trainer, max_epochs=1, accelerator="cpu"), "images": images, "labels": labels}
    exec(code, scope | {"model": Classifier(), "train_loader": loader(), "val_loader": loader(Images(80))})
    assert re.search(r"explain(er)?\(", code) or list(Path().rglob("events.out.tfevents.*"))


def test_the_hydra_form():
    (form,) = blocks(PAGES["options.md"], "yaml")
    assert validate(hydra.utils.instantiate(yaml.safe_load(form)))["shap"].index.tolist() == [3, 17, 42]


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    targets = re.findall(r"\]\(([^)#]+)[^)]*\)", text_of(name))
    assert [target for target in targets if not (PAGES[name].parent / target).exists()] == []


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("methods.md", METHODS),
        ("statistics.md", STATISTICS),
        ("representations.md", [kind.__name__ for kind in VIEWS.values()]),
        ("representations.md", own_arguments(probelight.RepresentationMonitor)),
        ("shortcuts.md", own_arguments(probelight.ShortcutDetector)),
        ("options.md", inspect.signature(probelight.ExplanationMonitor).parameters),
    ],
)
def test_everything_is_documented(page, names):
    assert [name for name in names if f"`{name}" not in text_of(page)] == []


def test_the_messages_of_troubleshooting_exist():
    source = "".join(file.read_text() for file in ROOT.glob("src/**/*.py"))
    quoted = re.findall(r"^\| `([^`]+)`[^|]*\|", text_of("troubleshooting.md").partition("| You see")[0], re.MULTILINE)
    assert [message for message in quoted if message not in source] == ["Unknown layer"]  # put together by `unknown`
