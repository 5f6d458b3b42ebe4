"""Writes pictures and texts to files, where no logger takes them."""

from itertools import count

from fsspec.core import url_to_fs

from probelight.output.record import Record


def write_files(folder: str, record: Record) -> None:
    """Writes a record's pictures and texts, with a subfolder for each key.

    A name that is taken gets a version number, because trainings without a logger share one folder.
    """
    filesystem, root = url_to_fs(folder)
    files = {(key, "png"): picture.png for key, picture in record.pictures.items()}
    files |= {(key, "txt"): text.encode() for key, text in record.texts.items()}
    for (key, ending), content in files.items():
        filesystem.makedirs(f"{root}/{key}", exist_ok=True)
        stem = f"{root}/{key}/epoch={record.moment.epoch:03d}-step={record.moment.step:06d}"
        names = (f"{stem}-v{version}.{ending}" if version else f"{stem}.{ending}" for version in count())
        filesystem.pipe_file(next(name for name in names if not filesystem.exists(name)), content)
