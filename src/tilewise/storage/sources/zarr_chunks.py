"""Decoding a local Zarr array's chunks with numcodecs: one at a time, or after a fork, where tensorstore cannot run.

It is several times as fast as zarr-python, and needs no helper process.
"""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numcodecs
import numpy as np

from tilewise.geometry.boxes import Box, Shape, box_shape, tile_parts

_COMPRESSORS = ("zstd", "gzip", "blosc", "crc32c")
_ABSENT = 2**64 - 1
_DAMAGE = (OSError, ValueError, RuntimeError, EOFError, zlib.error)
_LITTLE = {"name": "bytes", "configuration": {"endian": "little"}}


@dataclass(frozen=True)
class PlainChunks:
    """
    Attributes:
        order: The axes of a stored chunk, outermost first.
        codecs: From the stored bytes to the cells.
        index: For shards: whether their index is at the start, and whether it has a checksum.
    """

    chunks: Shape
    shard: Shape
    dtype: np.dtype
    order: Sequence[int]
    codecs: Sequence[Any]
    index: tuple[bool, bool] | None = None

    @classmethod
    def of(
        cls, metadata: dict[str, Any], chunks: Shape, shard: Shape, dtype: np.dtype
    ) -> "PlainChunks | None":
        """None for an array with other codecs than the usual ones."""
        order, index = list(range(len(chunks))), None
        if dtype.kind not in "biufc" or not chunks:
            return None
        if metadata["zarr_format"] == 2:
            found = [numcodecs.get_codec(metadata["compressor"])] if metadata["compressor"] else []
            order = order[::-1] if metadata["order"] == "F" else order
            return (
                None if metadata["filters"] else cls(chunks, shard, np.dtype(metadata["dtype"]), order, found)
            )
        codecs = list(metadata["codecs"])
        if [codec["name"] for codec in codecs] == ["sharding_indexed"]:
            settings = codecs[0]["configuration"]
            first, *others = settings["index_codecs"]
            if first != _LITTLE or [codec["name"] for codec in others] not in ([], ["crc32c"]):
                return None
            codecs = list(settings["codecs"])
            index = (settings.get("index_location") == "start", bool(others))
        if codecs[0]["name"] == "transpose":
            order = codecs.pop(0)["configuration"]["order"]
        names = [codec["name"] for codec in codecs]
        if names[0] != "bytes" or not set(names[1:]) <= set(_COMPRESSORS):
            return None
        dtype = dtype.newbyteorder(">" if codecs[0].get("configuration", {}).get("endian") == "big" else "<")
        return cls(
            chunks, shard, dtype, order, [numcodecs.get_codec({"id": name}) for name in names[:0:-1]], index
        )

    def read(self, box: Box, fill: Any, path_of: Callable[[Shape], str]) -> np.ndarray:
        """`path_of` gives the file of the shard at a position."""
        out = np.empty(box_shape(box), self.dtype.newbyteorder("="))
        for at, in_shard, in_box in tile_parts(box, self.shard):
            into, path = out[in_box], path_of(at)
            try:
                with open(path, "rb", buffering=0) as file:
                    self._read_shard(file, in_shard, fill, into)
            except FileNotFoundError:
                into[...] = fill
            except _DAMAGE as error:
                raise OSError(f"{path} cannot be decoded: {error}") from error
        return out

    def _read_shard(self, file: Any, box: Box, fill: Any, out: np.ndarray) -> None:
        if self.index is None:
            out[...] = self._decoded(file.read())[box]
            return
        ranges = self._ranges(file)
        for at, in_chunk, in_box in tile_parts(box, self.chunks):
            offset, length = ranges[at].tolist()
            if offset == _ABSENT:
                out[in_box] = fill
                continue
            file.seek(offset)
            out[in_box] = self._decoded(file.read(length))[in_chunk]

    def read_chunk(self, at: Shape, path_of: Callable[[Shape], str]) -> np.ndarray | None:
        """The whole chunk at this position, which may be read-only. None if it is not stored."""
        shard, within = zip(*map(divmod, at, self._grid), strict=True)
        try:
            with open(path := path_of(shard), "rb", buffering=0) as file:
                if self.index is None:
                    return self._decoded(file.read())
                offset, length = self._ranges(file)[within].tolist()
                if offset == _ABSENT:
                    return None
                file.seek(offset)
                return self._decoded(file.read(length))
        except FileNotFoundError:
            return None
        except _DAMAGE as error:
            raise OSError(f"{path} cannot be decoded: {error}") from error

    @cached_property
    def _grid(self) -> Shape:
        return tuple(n // side for n, side in zip(self.shard, self.chunks, strict=True))

    @cached_property
    def _checksum(self) -> Any:
        return numcodecs.get_codec({"id": "crc32c"})

    def _ranges(self, file: Any) -> np.ndarray:
        """The offset and length of each chunk of a shard."""
        assert self.index is not None
        at_start, checked = self.index
        size = 16 * math.prod(self._grid) + 4 * checked
        file.seek(*((0, 0) if at_start else (-size, 2)))
        stored = self._checksum.decode(file.read(size)) if checked else file.read(size)
        return np.frombuffer(stored, "<u8").reshape(*self._grid, 2)

    def _decoded(self, stored: Any) -> np.ndarray:
        for codec in self.codecs:
            # Blosc trusts the length in its header, and would read past the end of a truncated chunk.
            if codec.codec_id == "blosc" and not 16 <= int.from_bytes(stored[12:16], "little") <= len(stored):
                raise ValueError("it is truncated")
            stored = codec.decode(stored)
        cells = np.frombuffer(stored, self.dtype).reshape([self.chunks[axis] for axis in self.order])
        return cells.transpose([self.order.index(axis) for axis in range(cells.ndim)])
