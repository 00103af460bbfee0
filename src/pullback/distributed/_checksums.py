"""Proof that a folder's files are those that were saved. The ranks share the reading, and hold little of it at once."""

import hashlib
import io
import json
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata

from pullback.distributed._folders import CHECKSUMS, DATA_FILES, METADATA
from pullback.distributed._together import own_share

BLOCK = 2**22


def own_checksums(folder: Path) -> dict[str, dict[str, Any]]:
    """Of this rank's share of the files."""
    names = [*_by_rank(file.name for file in folder.glob(DATA_FILES)), METADATA]
    return {
        name: {"bytes": (folder / name).stat().st_size, "sha256": _digest(folder / name)} for name in own_share(names)
    }


def verified_metadata(folder: Path) -> Metadata:
    """Raise if this rank's share of the files is damaged."""
    with _blaming(folder / METADATA):
        if not (folder / METADATA).exists():
            raise ValueError("it is missing. Were files that start with a dot left out of a copy?")
    if not (folder / CHECKSUMS).exists():
        return _verified_without_checksums(folder)
    with _blaming(folder / CHECKSUMS):
        saved = json.loads((folder / CHECKSUMS).read_bytes())
        sizes, digests = ({name: own[key] for name, own in saved.items()} for key in ("bytes", "sha256"))
    read = {METADATA, *own_share(_by_rank(sizes.keys() - {METADATA}))}
    for name in sorted({METADATA, *sizes}):
        with _blaming(folder / name):
            _check_size(folder / name, sizes[name])
            if name in read and _digest(folder / name) != digests[name]:
                raise ValueError(f"it is not what was saved, for its checksum differs from that in {CHECKSUMS}")
    return FileSystemReader(folder).read_metadata()


def _verified_without_checksums(folder: Path) -> Metadata:
    """The metadata says where each value lies, and each is a zip archive with a CRC of its own."""
    with _blaming(folder / METADATA):
        metadata, spans = FileSystemReader(folder).read_metadata(), defaultdict(list)
        for place in metadata.storage_data.values():
            spans[place.relative_path].append((place.offset, place.length))
    read = own_share(_by_rank(spans))
    for name, own in spans.items():
        with _blaming(folder / name), (folder / name).open("rb") as stream:
            _check_size(folder / name, sum(max(own)))
            for offset, length in own if name in read else ():
                _check_archive(_Span(stream, offset, length))
    return metadata


def _by_rank(names: Iterable[str]) -> list[str]:
    """So that a rank reads the file that it wrote, or will load."""
    return sorted(names, key=lambda name: (len(name), name))


@contextmanager
def _blaming(file: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged pickle or archive raises all kinds
        raise RuntimeError(
            f"the checkpoint at {file.parent} failed its check, and nothing was loaded: {file}: {error}\n"
            "Restore that file. Or load an older checkpoint with step=, and move this folder away before its step is "
            "saved again"
        ) from None


def _check_size(file: Path, expected: int) -> None:
    if (size := file.stat().st_size) != expected:
        raise ValueError(f"it must have {expected} bytes, but has {size}")


def _digest(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(BLOCK):
            digest.update(block)
    return digest.hexdigest()


def _check_archive(span: "_Span") -> None:
    with zipfile.ZipFile(span) as archive:
        for member in archive.infolist():
            with archive.open(member) as stream:
                while member.CRC and stream.read(BLOCK):  # torch can be told to write no CRC
                    pass


class _Span(io.RawIOBase):
    """A part of a file, as a file."""

    def __init__(self, stream: BinaryIO, offset: int, length: int) -> None:
        self._stream, self._offset, self._length, self._position = stream, offset, length, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._length)[whence], 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(self._length - self._position, 0)
        self._stream.seek(self._offset + self._position)
        data = self._stream.read(left if size < 0 else min(size, left))
        self._position += len(data)
        return data
