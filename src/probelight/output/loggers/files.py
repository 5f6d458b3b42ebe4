"""Writes pictures and texts to files, where no logger takes them."""

from probelight.core.results.moment import Moment
from probelight.output.folders import Folder
from probelight.output.record import Record


def write_files(folder: str, record: Record) -> None:
    """Writes a record's pictures and texts, with a subfolder for each key."""
    trains = record.moment.stage in ("before", "fit")  # a later validation must not displace the last epoch
    for key, ending, content in files_of(record):
        record.files.add(Folder(f"{folder}/{key}"), trains, stem_for(record.moment), ending, content)


def files_of(record: Record) -> list[tuple[str, str, bytes]]:
    """The key, file ending and content of each picture and text."""
    pictures = [(key, ".png", picture.png) for key, picture in record.pictures.items()]
    return pictures + [(key, ".txt", text.encode()) for key, text in record.texts.items()]


def stem_for(moment: Moment) -> str:
    return f"epoch={moment.epoch:03d}-step={moment.step:06d}"
