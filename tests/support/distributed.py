"""One rank of a real distributed job: `python -m tests.support.distributed STRATEGY NODES DEVICES CASE...`

Each case is trained without and with the callbacks. Every rank saves what it saw as CASE-RANK.pt.
"""

import os
import sys
import warnings
from datetime import timedelta

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import distributed
from torch.distributed.fsdp import fully_shard

from probelight import ExplanationMonitor, ProbelightWarning
from probelight.isolation import weights
from probelight.methods import Saliency
from tests.support.identity import all_callbacks, state_of
from tests.support.training import Classifier, Images, Runs, Stream, fit, loader

EXPLAINED = []  # samples in each of our passes on this rank


def counted(module, batch):
    EXPLAINED.append(len(batch[0]))
    return module(batch[0])


def failing_on_rank_one(module, batch):
    if distributed.get_rank() == 1 and module.global_step == 2:
        raise RuntimeError("a bad sample")
    return module(batch[0])


def short_of_memory_on_rank_one(module, batch):
    if distributed.get_rank() == 1 and len(batch[0]) > 4:
        torch.empty(2**60, dtype=torch.uint8)
    return module(batch[0])


def talking(module, batch):
    if module.global_step:
        distributed.all_reduce(torch.ones(1))
    return module(batch[0])


class BrokenOnRankOne(Saliency):
    def attribute(self, passes, needs):
        assert distributed.get_rank() == 0, "a bad kernel"
        return super().attribute(passes, needs)


CASES = {
    "default": lambda: [ExplanationMonitor(forward=counted)],
    "everything": all_callbacks,
    "small": lambda: [ExplanationMonitor(probe=1)],
    "stream": lambda: [ExplanationMonitor()],
    "subset": lambda: [ExplanationMonitor()],
    "error": lambda: [ExplanationMonitor(forward=failing_on_rank_one)],
    "method": lambda: [ExplanationMonitor(["saliency", BrokenOnRankOne(name="broken")])],
    "memory": lambda: [ExplanationMonitor(forward=short_of_memory_on_rank_one)],
    "collective": lambda: [ExplanationMonitor(forward=talking)],
    "budget": lambda: [ExplanationMonitor(time_budget=1e-9)],
    "sharded": lambda: [ExplanationMonitor(sharded=True)],
    "not_opted_in": lambda: [ExplanationMonitor()],
}


def validation_loader(case):
    if case == "subset":
        return loader(sampler=torch.utils.data.SubsetRandomSampler(range(0, 48, 2)))
    return loader(Stream(Images()) if case == "stream" else None)


class Sharded(Classifier):
    def configure_model(self):
        if not hasattr(self.net, "reshard"):
            for part in (self.net[0], self.net[3], self.net):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])


class Witness(Runs):
    """Saves from inside the rank, because a spawned one does not return."""

    def __init__(self, name, explanations):
        super().__init__(explanations or ExplanationMonitor())
        self.name, self.warnings = name, []

    def setup(self, trainer, module, stage):
        torch.manual_seed(0)
        EXPLAINED.clear()

    def note(self, message, category, *args):
        self.warnings += [str(message)] * (category is ProbelightWarning)

    def on_train_start(self, trainer, module):
        self.maps.append(self.explanations.latest)

    def on_train_end(self, trainer, module):
        seen = {"state": state_of(trainer), "maps": self.maps, "scalars": self.scalars, "warnings": self.warnings}
        torch.save(seen | {"explained": sum(EXPLAINED)}, f"{self.name}-{trainer.global_rank}.pt")


class SetUpFirst(pl.Callback):
    def __init__(self, witness):
        self.witness = witness

    def setup(self, trainer, module, stage):
        weights.SMALL = 0  # as for a model of real size
        warnings.simplefilter("always", ProbelightWarning)
        warnings.showwarning = self.witness.note


def main(strategy, nodes, devices, *cases):
    torch.set_num_threads(1)
    for case in cases:
        for name, callbacks in ((f"{case}-plain", []), (case, CASES[case]())):
            pl.seed_everything(0, verbose=False)
            witness, key = Witness(name, callbacks[0] if callbacks else None), "xai/saliency/gini"
            monitored = bool(callbacks) and case not in ("not_opted_in", "budget")
            monitors = [EarlyStopping(key, patience=5), ModelCheckpoint(name, monitor=key)] * monitored
            limit = {"timeout": timedelta(seconds=60), "process_group_backend": "gloo"}
            fit(
                SetUpFirst(witness),
                *callbacks,
                witness,
                *monitors,
                model=Sharded() if strategy == "fsdp2" else Classifier(),
                val=validation_loader(case),
                strategy=ModelParallelStrategy(int(devices), 1, False, **limit)
                if strategy == "fsdp2"
                else DDPStrategy(start_method=strategy, **limit),
                num_nodes=int(nodes),
                devices=int(devices),
                max_epochs=2,
                default_root_dir=name,
                enable_checkpointing=monitored,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
    if distributed.is_initialized():
        distributed.barrier()
    os._exit(0)  # gloo's threads sometimes abort the interpreter while it shuts down
