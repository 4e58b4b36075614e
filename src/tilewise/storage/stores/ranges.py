"""A file that is read by ranges of bytes: on disk, on S3 or behind HTTP."""

import io
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tilewise.storage.stores import bulk
from tilewise.storage.stores.location import BLOCK, Location

#: Ranges with no more than this between them are asked for together, up to this many bytes.
_LARGEST_GAP, _LARGEST_REQUEST = 2**10, 2**20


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
        answers = file.parent.spec().call(bulk.get_parts, file.name, requests)
    except OSError as error:
        if not re.search("OUT_OF_RANGE|FAILED_PRECONDITION", str(error)):
            raise
        file.part(slice(0, 1))  # It may be a shorter file now.
        raise OSError(f"{file} cannot be read: it is truncated.") from None
    return [file.checked(answer) or b"" for answer in answers]


class RemoteHeader(io.RawIOBase):
    """A remote file for a library to read its header from. It keeps the blocks that were asked for.

    A signed URL may not allow asking for the size, so the file seems endless, and reads past its end come back short.
    """

    SIZE = 2**62

    def __init__(self, file: Location) -> None:
        self.name, self.file, self._position = file.name, file, 0
        self._blocks: dict[int, bytes] = {}

    @classmethod
    def of(cls, file: Location) -> "RemoteHeader | None":
        """With its first block read, and its `file` pinned. None if there is no such file."""
        answer = file.parent.spec().call(bulk.get_up_to, file.name, slice(0, BLOCK))
        header = cls(replace(file, version=answer.version))
        header._blocks[0] = answer.value
        return header if answer.state == "value" else None

    @property
    def start(self) -> bytes:
        return self._blocks[0]

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = (
            offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.SIZE}[whence]
        )
        return self._position

    def readinto(self, buffer: Any) -> int:
        into = memoryview(buffer).cast("B")
        numbers = range(self._position // BLOCK, (self._position + len(into) - 1) // BLOCK + 1)
        if missing := [number for number in numbers if number not in self._blocks]:
            found = self.file.part(slice(missing[0] * BLOCK, (missing[-1] + 1) * BLOCK))
            if found is None:
                raise FileNotFoundError(f"{self.file} does not exist.")
            for i, number in enumerate(range(missing[0], missing[-1] + 1)):
                self._blocks[number] = found[i * BLOCK : (i + 1) * BLOCK]
        start = self._position % BLOCK
        data = b"".join(self._blocks[number] for number in numbers)[start : start + len(into)]
        into[: len(data)] = data
        self._position += len(data)
        return len(data)

    def readall(self) -> bytes:
        """The whole file."""
        return self.start if len(self.start) < BLOCK else self.file.part(slice(0, self.SIZE)) or b""

    def parts(self) -> dict[int, bytes]:
        """What was read, by offset."""
        return {number * BLOCK: block for number, block in self._blocks.items() if block}


def write_sparse(path: Path, parts: Iterable[tuple[int, bytes]], least: int = 0) -> None:
    """A file of at least `least` bytes, with each part at its own offset. The gaps take no room on the disk."""
    with path.open("wb") as file:
        file.truncate(least)
        for offset, part in parts:
            file.seek(offset)
            file.write(part)
