from itertools import count

from fsspec.core import url_to_fs

from probelight.writers.record import Record


def write_pictures(folder: str, record: Record) -> None:
    """Never over another picture: runs without a logger share one folder."""
    filesystem, root = url_to_fs(folder)
    for key, picture in record.pictures.items():
        filesystem.makedirs(f"{root}/{key}", exist_ok=True)
        stem = f"{root}/{key}/epoch={record.epoch:03d}-step={record.step:06d}"
        names = (f"{stem}-v{version}.png" if version else f"{stem}.png" for version in count())
        filesystem.pipe_file(next(name for name in names if not filesystem.exists(name)), picture.png)
