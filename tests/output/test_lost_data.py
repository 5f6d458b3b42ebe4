"""Shared folders, damaged files and remote file systems lose nothing."""

import json
import multiprocessing
import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

from probelight import ExplanationMonitor, ProbelightError, ShortcutDetector, load_history
from probelight.core.messages import Messages
from probelight.core.results.moment import Moment
from probelight.core.results.results import Results
from probelight.output import folders
from probelight.output.folders import Folder
from probelight.output.history.writing import HistoryWriter
from probelight.output.report.cli import main
from tests.monitor.test_faults import warned
from tests.shortcuts.test_shortcuts import Fixed, mark, scenes
from tests.support.training import fit, loader, trainer


def monitor(save_dir="maps", **options):
    return ExplanationMonitor(["saliency"], 2, save_dir=save_dir, **options)


def steps(path="maps"):
    history = load_history(path)
    assert all(entry.attributions and entry.annotated("") for entry in history)
    return [entry.step for entry in history]


def contents(pattern="0*"):
    return {file: file.read_bytes() for file in Path("maps").glob(pattern)}


def test_a_history_is_written_pruned_resumed_and_reported_anywhere(place):
    fit(monitor(place, keep=3)).save_checkpoint("saved.ckpt")
    fit(monitor(place, keep=3), max_epochs=2, ckpt_path="saved.ckpt")
    fit(monitor(place))
    assert (steps(place), steps(f"{place}/run-2")) == ([0, 4, 7], [0, 3])
    assert len(Folder(place).names()) == 3 * 3 + 3  # and the inputs, run.json and run-2
    main(["report", place, "-o", f"{place}/report[1]*.html"])
    assert b"xai/saliency/gini" in Folder(place).read("report[1]*.html")


def test_a_file_system_without_exclusive_creation(monkeypatch):
    def only_read_and_write(self, path, mode="rb", original=MemoryFileSystem._open, **options):
        if mode not in ("rb", "wb"):
            raise NotImplementedError(mode)
        return original(self, path, mode, **options)

    monkeypatch.setattr(MemoryFileSystem, "_open", only_read_and_write)
    fit(monitor("memory://plain/maps"))
    assert steps("memory://plain/maps") == [0, 3]


def test_two_resumed_in_turn_keep_their_entries():
    fit(monitor()).save_checkpoint("saved.ckpt")
    fit(monitor(), max_epochs=3, ckpt_path="saved.ckpt")
    before = contents()
    fit(monitor(), max_epochs=2, ckpt_path="saved.ckpt")
    assert steps() == [0, 3, 4, 7, 11, 4, 7]
    assert before.items() <= contents().items()


def test_keep_spares_another_training_from_the_same_checkpoint():
    fit(monitor(keep=3)).save_checkpoint("saved.ckpt")
    fit(monitor(keep=3), max_epochs=3, ckpt_path="saved.ckpt")
    fit(monitor(keep=3), max_epochs=2, ckpt_path="saved.ckpt")
    assert steps() == [0, 7, 11, 4, 7]


def resume_with_the_others(barrier):
    write = Folder.write

    def in_step(self, name, content):
        if name.endswith("values.safetensors"):  # all have their numbers, and none has finished its entry
            barrier.wait(60)
        write(self, name, content)

    Folder.write = in_step
    fit(monitor(), max_epochs=3, ckpt_path="saved.ckpt")


def test_two_resumed_at_once_keep_their_entries():
    fit(monitor()).save_checkpoint("saved.ckpt")
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(2)
    processes = [context.Process(target=resume_with_the_others, args=[barrier]) for _ in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
    assert [process.exitcode for process in processes] == [0, 0]
    assert steps() == [0, 3, 4, 4, 7, 7, 11, 11]


@pytest.mark.parametrize("keep", [None, 2])
def test_writers_that_race_lose_no_entry_input_or_finding(place, keep):
    fit(monitor("source"))
    entry = load_history("source")[0]

    def train(who):
        writer = HistoryWriter(place, keep, Messages())
        writer.begin("shared", [])
        for step in range(3):
            samples = entry.annotated("", torch.full_like(entry.annotated("").inputs, step))
            writer.save(Moment("fit", step, step), {"who": who}, {"": Results(attributions=maps, samples=samples)})
        writer.save_findings([(f"by {who}", None)])

    maps, generator = entry.attributions, random.getstate()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(train, range(2)))
    history, kept = load_history(place), [0, 1, 2] if keep is None else [0, 2]
    assert sorted((one.metrics["who"], one.step) for one in history) == [(who, n) for who in range(2) for n in kept]
    assert all(one.attributions and (one.annotated("").inputs == one.step).all() for one in history)
    assert sorted(text for text, _ in history.findings) == ["by 0", "by 1"]
    assert place.startswith("s3") or random.getstate() == generator  # the server draws its own numbers


def test_of_new_trainings_that_start_together_each_gets_a_folder(place):
    def train(who):
        HistoryWriter(place, None, Messages()).save(Moment("before", 0, 0), {"who": who}, {})

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(train, range(3)))
    found = [[entry.metrics["who"] for entry in load_history(place + sub)] for sub in ("", "/run-2", "/run-3")]
    assert sorted(found) == [[0], [1], [2]]


def test_what_a_killed_process_left_blocks_nothing(monkeypatch):
    monkeypatch.setattr(folders, "PATIENCE", 0.2)
    fit(monitor()).save_checkpoint("saved.ckpt")
    Path(f"maps/{folders.LOCK}dead").touch()
    Path("maps/000002.pending").touch()
    fit(monitor(), max_epochs=2, ckpt_path="saved.ckpt")
    assert steps() == [0, 3, 4, 7]
    assert not contents(".*")


@pytest.mark.parametrize("left", [b"", b'{"format": 1, "i', b'{"format": 1}', b"\0\xff\0"])
def test_a_damaged_run_file_in_a_new_folder(left):
    Folder("maps").write("run.json", left)
    fit(monitor())
    assert steps() == [0, 3]


@pytest.mark.parametrize("size", [0, 20, None], ids=["empty", "cut", "missing"])
def test_a_damaged_run_file_beside_entries(size):
    fit(monitor()).save_checkpoint("saved.ckpt")
    before, run_file = contents(), Path("maps/run.json").read_bytes()
    os.remove("maps/run.json") if size is None else os.truncate("maps/run.json", size)
    fit(monitor(keep=1))
    assert (steps(), steps("maps/run-2")) == ([0, 3], [3])
    fit(monitor(), max_epochs=2, ckpt_path="saved.ckpt")
    assert steps() == [0, 3, 4, 7]
    assert before.items() <= contents().items()
    assert Path("maps/run.json").read_bytes() == run_file


def test_a_newer_run_file_is_not_taken_for_a_damaged_one():
    Folder("maps").write("run.json", newer := json.dumps({"format": 2}).encode())
    with warned("newer.*Upgrade"):
        fit(monitor())
    with pytest.raises(ProbelightError, match=r"newer.*Upgrade"):
        load_history("maps")
    assert list(contents("*").values()) == [newer]


def test_other_empty_files_do_not_block_the_folder():
    fit(monitor()).save_checkpoint("saved.ckpt")
    for file in ["maps/000001.json", *contents("inputs-*")]:
        os.truncate(file, 0)
    with warned("for the timeline failed.*inputs-.*is damaged"):
        fit(monitor(keep=3), max_epochs=3, ckpt_path="saved.ckpt")
    history = load_history("maps")
    assert [entry.step for entry in history[-2:] if entry.annotated("")] == [7, 11]


def test_a_failed_entry_leaves_no_files(monkeypatch):
    def refuse_entries(self, name, content, write=Folder.write):
        if name == "000000.json":
            raise OSError("refused")
        write(self, name, content)

    monkeypatch.setattr(Folder, "write", refuse_entries)
    with warned("refused"):
        fit(monitor())
    assert not contents()


class Tested(Fixed):
    __test__ = False

    def test_step(self, batch, batch_idx):
        return self.validation_step(batch, batch_idx)


def test_findings_of_a_test_are_saved_even_beside_a_damaged_list():
    Folder("maps").write("run.json", b"")
    callbacks = [monitor(), ShortcutDetector()]
    trainer(callbacks[0]).validate(Tested(mark), loader(scenes(), 100), verbose=False)
    Path("maps/findings.json").touch()
    Path("maps/finding-0.png").write_bytes(b"earlier")
    with warned("predictions depend on"):
        trainer(*callbacks).test(Tested(mark), loader(scenes(), 100), verbose=False)
    (_, earlier), (text, png) = load_history("maps").findings
    assert (earlier, text, png[:4]) == (b"earlier", str(callbacks[1].findings[0]), b"\x89PNG")
