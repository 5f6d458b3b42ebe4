"""`probelight report` for 100 epochs of the default probe at 224 px. One epoch's maps are saved 100 times"""

import subprocess
import sys
import tempfile
from pathlib import Path

from torch.utils.data import DataLoader, TensorDataset

from benchmarks.measuring import print_table, timed
from benchmarks.subjects import labelled_photos, resnet18
from probelight import ExplanationMonitor, load_history
from probelight.core.messages import Messages
from probelight.core.results.moment import Moment
from probelight.core.results.results import Results
from probelight.methods import GradientSHAP
from probelight.output.history.writing import HistoryWriter
from tests.support.training import Classifier, validate


def main(device):
    model = resnet18(device)
    data = DataLoader(TensorDataset(*(tensor.cpu() for tensor in labelled_photos(model, 24, 224, device))), 8)
    with tempfile.TemporaryDirectory() as folder:
        monitor = ExplanationMonitor(["gradcam", "saliency", GradientSHAP(4)], save_dir=f"{folder}/one")
        maps = validate(monitor, Classifier(model), data, default_root_dir=folder)
        (entry,), writer = load_history(f"{folder}/one"), HistoryWriter(f"{folder}/run", None, Messages())
        for epoch in range(100):
            writer.save(
                Moment("fit", epoch, epoch),
                entry.metrics,
                {"": Results(attributions=maps, samples=entry.annotated(""))},
            )
        command = [
            Path(sys.executable).with_name("probelight"),
            "report",
            f"{folder}/run",
            "-o",
            f"{folder}/report.html",
        ]
        _, seconds = timed(lambda: subprocess.run(command, check=True, capture_output=True))
        per_run = sum(file.stat().st_size for file in Path(folder).glob("run/000000.*"))
        print_table(
            ["Saved per run, MB", "Seconds, start-up included", "Page, MB"],
            [[per_run / 1e6, seconds, Path(folder, "report.html").stat().st_size / 1e6]],
        )
