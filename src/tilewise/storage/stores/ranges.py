"""A file that is read by ranges of bytes: on disk, on S3 or behind HTTP."""

import io
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from tilewise.storage.stores import bulk
from tilewise.storage.stores.location import Location
from tilewise.storage.stores.remote import is_web

_BLOCK = 2**16
#: Ranges with no more than this between them are asked for together, up to this many bytes.
_LARGEST_GAP, _LARGEST_REQUEST = 2**10, 2**20


def _key(file: Location) -> str:
    return unquote(file.name) if is_web(file.url) else file.name


def read_ranges(file: Location, ranges: Sequence[tuple[int, int]]) -> Iterator[bytes]:
    """The bytes at each offset and length, which are in rising order. Neighbours are read together."""
    requests: list[slice] = []
    served: list[list[tuple[int, int]]] = []
    for offset, length in ranges:
        last = requests[-1] if requests else None
        if last and offset - last.stop <= _LARGEST_GAP and offset + length - last.start <= _LARGEST_REQUEST:
            requests[-1] = slice(last.start, max(last.stop, offset + length))
            served[-1].append((offset - last.start, length))
        else:
            requests.append(slice(offset, offset + length))
            served.append([(0, length)])
    answers = _from_disk(file, requests) if file.local else _from_server(file, requests)
    for answer, parts in zip(answers, served, strict=True):
        for start, length in parts:
            yield answer[start : start + length]


def _from_disk(file: Location, requests: list[slice]) -> Iterator[bytes]:
    with open(file.url, "rb", buffering=0) as handle:
        for request in requests:
            handle.seek(request.start)
            yield handle.read(request.stop - request.start)


def _from_server(file: Location, requests: list[slice]) -> list[bytes]:
    """All are asked for at once."""
    try:
        return list(file.parent.spec().call(bulk.get_parts, _key(file), requests))
    except OSError as error:
        if "OUT_OF_RANGE" not in str(error):
            raise
        raise OSError(f"{file} cannot be read: it is truncated.") from None


def remote_bytes(file: Location, part: slice) -> bytes | None:
    """As much of `part` as the file has. None if there is no such file."""
    return file.parent.spec().call(bulk.get_up_to, _key(file), part)


class RemoteHeader(io.RawIOBase):
    """A remote file for a library to read its header from. It keeps the blocks that were asked for.

    A signed URL may not allow asking for the size, so the file seems endless, and reads past its end come back short.
    """

    SIZE = 2**62

    def __init__(self, file: Location) -> None:
        self.name, self._file, self._position = file.name, file, 0
        self._blocks: dict[int, bytes] = {}

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = (
            offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.SIZE}[whence]
        )
        return self._position

    def readinto(self, buffer: Any) -> int:
        into = memoryview(buffer).cast("B")
        numbers = range(self._position // _BLOCK, (self._position + len(into) - 1) // _BLOCK + 1)
        if missing := [number for number in numbers if number not in self._blocks]:
            found = remote_bytes(self._file, slice(missing[0] * _BLOCK, (missing[-1] + 1) * _BLOCK))
            if found is None:
                raise FileNotFoundError(f"{self._file} does not exist.")
            for i, number in enumerate(range(missing[0], missing[-1] + 1)):
                self._blocks[number] = found[i * _BLOCK : (i + 1) * _BLOCK]
        start = self._position % _BLOCK
        data = b"".join(self._blocks[number] for number in numbers)[start : start + len(into)]
        into[: len(data)] = data
        self._position += len(data)
        return len(data)

    def save(self, path: Path) -> None:
        """Write what was read to a sparse local file, each block at its own offset."""
        with path.open("wb") as file:
            for number, block in self._blocks.items():
                file.seek(number * _BLOCK)
                file.write(block)
