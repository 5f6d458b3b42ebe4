"""Units that never change."""

from probelight.views.base import Snapshot, View


class DeadUnits(View):
    """The fraction of each layer's units that give the same value for every sample at every position."""

    name = "dead_units"
    fewest_samples = 64

    def show(self, snapshot: Snapshot) -> None:
        for layer, features in snapshot.features.items():
            spread = features.peak.amax(0) - features.low.amin(0)
            # A GELU that is stuck far below zero still moves a little.
            snapshot.log(f"{layer.name}/dead_fraction", (spread <= 1e-6 * spread.max()).float().mean())
