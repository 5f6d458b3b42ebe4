"""Drawing and logging 48 overlays of 224 px photos to TensorBoard"""

import tempfile

from lightning.pytorch.loggers import TensorBoardLogger

from benchmarks.captum_callback import log_overlays
from benchmarks.measuring import medians, print_table
from benchmarks.subjects import labelled_photos, resnet18
from probelight import explain
from probelight.core.layout import Layout
from probelight.core.outcome import Outcome
from probelight.core.results.annotated import AnnotatedSamples
from probelight.core.results.moment import Moment
from probelight.core.results.naming import Naming, Normalisation
from probelight.methods import GradientSHAP
from probelight.output.loggers.tensorboard import write_media
from probelight.output.pictures.sheets import Sheets
from probelight.output.record import Picture, Record
from tests.support.photos import MEAN, STD


def main(device):
    model = resnet18(device)
    images, labels = labelled_photos(model, 16, 224, device)
    maps = {
        name: found.cpu() for name, found in explain(model, images, ["gradcam", "saliency", GradientSHAP(2)]).items()
    }
    images, labels = images.cpu(), labels.cpu()
    outcome = Outcome(labels, labels, labels, maps["shap"].confidence, labels != labels)
    annotated = AnnotatedSamples(
        images, None, Layout("image", 1), outcome, None, Naming({}, normalisation=Normalisation(MEAN, STD))
    )
    with tempfile.TemporaryDirectory() as folder:
        logger = TensorBoardLogger(folder)

        def ours():
            sheets = Sheets(annotated, maps, "Epoch 1")
            write_media(
                logger,
                Record(
                    Moment("fit", 0, 0), pictures={name: Picture(sheets.heatmaps(name), photo=True) for name in maps}
                ),
            )

        def theirs():
            for name, found in maps.items():
                log_overlays(logger.experiment, name, images, found.heatmap, ["281 > 281 99%"] * 16, 0)
            logger.experiment.flush()

        seconds = medians({"probelight": ours, "OpenCV and add_images": theirs})
    print_table(
        ["Drawn by", "Seconds", "Ratio"], [[name, time, time / seconds["probelight"]] for name, time in seconds.items()]
    )
