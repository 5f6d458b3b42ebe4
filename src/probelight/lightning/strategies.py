"""Which of Lightning's strategies the callbacks run under."""

from typing import Any

from probelight.core.libraries import is_a
from probelight.monitor.ranks import Ranks


def why_unsupported(strategy: Any, allow_sharded: bool) -> str | None:
    name = type(strategy).__name__
    if is_a(strategy, "ModelParallelStrategy"):
        if allow_sharded:
            return None
        return (
            f"{name} needs every rank in every pass, so a failure on one rank would hang the others. "
            "Pass `sharded=True` to accept that."
        )
    if is_a(strategy, "DeepSpeedStrategy") or is_a(strategy, "FSDPStrategy"):
        return (
            f"{name} owns the backward pass and keeps state in it, and extra passes are not verified to leave training "
            "unchanged. Use DDP or ModelParallelStrategy, or call `explain()` on a checkpoint."
        )
    if is_a(strategy, "DDPStrategy") or (is_a(strategy, "SingleDeviceStrategy") and strategy.root_device.type != "xla"):
        return None
    return f"{name} is not verified to leave training unchanged. Use one device or DDP, or `explain()` on a checkpoint."


def ranks_of(trainer: Any) -> Ranks:
    return Ranks(trainer.global_rank, trainer.world_size, is_a(trainer.strategy, "ModelParallelStrategy"))
