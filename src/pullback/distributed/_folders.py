"""A directory with a folder for each step: which of them were finished, and how one is begun, finished and deleted.

A save first puts UNFINISHED in its folder, and last renames that to CHECKSUMS. Neither name starts with a dot, so a
copy that loses torch's METADATA still says which it was.
"""

import json
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

METADATA, CHECKSUMS, UNFINISHED = ".metadata", "checksums.json", "unfinished"
DATA_FILES = "*.distcp"
ZIP_END, ZIP_END_BYTES = b"PK\x05\x06", 22  # a data file is a run of torch.save's zip archives


def checked_directory(directory: str | os.PathLike[str]) -> Path:
    if not isinstance(directory, (str, os.PathLike)):
        raise TypeError(f"directory must be a path, but got {type(directory).__name__}")
    if re.match(r"\w+://", os.fspath(directory)):
        raise ValueError(f"directory must be a path in the file system, but got the URL {directory}")
    literal, path = Path(directory), Path(os.path.expanduser(directory))
    if os.path.lexists(path) and not path.is_dir():
        raise ValueError(f"directory must be a folder, but {path} is a {'file' if path.exists() else 'broken link'}")
    if path != literal and step_folders(literal) and not step_folders(path):  # or the run would start over in silence
        raise ValueError(
            f"directory {directory} means {path}, but its checkpoints are in {literal.absolute()}. Move them"
        )
    return path


def folder_for(directory: Path, step: int) -> Path:
    return directory / f"step-{step:08}"


def step_folders(directory: Path) -> dict[int, Path]:
    paths = directory.iterdir() if directory.exists() else ()
    return {int(found[1]): path for path in paths if (found := re.fullmatch(r"step-([0-9]+)", path.name))}


def was_finished(folder: Path) -> bool:
    """It may have been damaged since. Only what is surely an interrupted save is passed over, and overwritten."""
    if not folder.is_dir():
        return True
    names = set(os.listdir(folder))
    if CHECKSUMS in names:
        return True
    if names & {UNFINISHED, f"{METADATA}.tmp"}:
        return False
    # Saves without checksums left no mark of their own, so their data must tell.
    written = [file for file in folder.glob(DATA_FILES) if file.stat().st_size]
    return METADATA in names or (bool(written) and all(map(_ends_whole, written)))


def _ends_whole(file: Path) -> bool:
    with file.open("rb") as stream:
        stream.seek(max(file.stat().st_size - ZIP_END_BYTES, 0))
        return stream.read().startswith(ZIP_END)


def begin(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / UNFINISHED).touch()
    for leftover in [*folder.glob(DATA_FILES), *folder.glob(f"{METADATA}*")]:
        leftover.unlink()


def finish(folder: Path, checksums: Mapping[str, Any]) -> None:
    with (folder / UNFINISHED).open("w", encoding="utf-8") as stream:
        json.dump(checksums, stream, indent=1)
        stream.flush()
        os.fsync(stream.fileno())
    (folder / UNFINISHED).replace(folder / CHECKSUMS)


def delete_all_but(count: int, finished: Mapping[int, Path]) -> None:
    """A folder that lacks its metadata neither counts nor goes: a copy of that file would mend it."""
    for step in sorted((step for step, folder in finished.items() if (folder / METADATA).exists()), reverse=True)[
        count:
    ]:
        if (folder := finished[step]).is_symlink():
            folder.unlink()
        else:
            (folder / UNFINISHED).touch()  # so that half of a folder is not taken for a checkpoint
            (folder / CHECKSUMS).unlink(missing_ok=True)
            (folder / METADATA).unlink()
            shutil.rmtree(folder)
