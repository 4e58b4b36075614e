"""Writing a tiled TIFF: all its directories first, as a Cloud-Optimised GeoTIFF has them, and then the tiles.

GDAL and tifffile want tiles in one order and on one thread. Here they are compressed side by side, in the order that
reads each chunk of the result once.
"""

import math
import struct
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tilewise.geometry.boxes import (
    Box,
    Shape,
    Tiling,
    box_shape,
    box_size,
    ceil_div,
    relative,
    shrink,
    tiles_touching,
    whole,
)
from tilewise.runtime.extras import require
from tilewise.runtime.machine import cpu_count
from tilewise.runtime.prefetch import in_order
from tilewise.storage.formats.files import FileRequest
from tilewise.storage.sources.zarr import ZarrArray
from tilewise.storage.stores.earlier import EarlierKeys
from tilewise.storage.stores.location import Location

#: By a tag's code: its TIFF type, how many values it has, and their little-endian bytes.
Tags = dict[int, tuple[int, int, bytes]]
#: Bytes that writing holds, besides a few shards.
MEMORY = 2**25

SUBFILE, BITS, PHOTOMETRIC, DESCRIPTION, SAMPLES, PLANAR, SAMPLE_FORMAT = 254, 258, 262, 270, 277, 284, 339
_WIDTH, _LENGTH, _COMPRESSION, _PREDICTOR = 256, 257, 259, 317
_TILE_WIDTH, _TILE_LENGTH, _OFFSETS, _COUNTS = 322, 323, 324, 325
_TYPES = {"<u2": 3, "<u4": 4, "<u8": 16}
_SCHEMES = {None: 1, "gzip": 8, "zstd": 50000, "jpeg": 7}
_SUB_IFDS, _JPEG_QUALITY = 330, 90
_TILE, _LEAST_BLOCK, _MOST_IN_FLIGHT = 256, 2**21, 2**23
#: Compression can add a little, and a classic TIFF's offsets end at 4 GiB.
_LARGEST_CLASSIC = 4 * 10**9


def numbers(*values: Any, dtype: str = "<u2") -> tuple[int, int, bytes]:
    array = np.asarray(values, dtype).ravel()
    return _TYPES[dtype], array.size, array.tobytes()


def text(value: str) -> tuple[int, int, bytes]:
    return 2, len(encoded := value.encode() + b"\0"), encoded


@dataclass(frozen=True)
class Encoding:
    tile: tuple[int, int]
    compression: str | None
    #: Warnings of what the user asked for and does not get.
    refused: list[str]

    @classmethod
    def of(cls, request: FileRequest, sizes: Mapping[Hashable, int]) -> "Encoding":
        """`sizes` are of the rows and columns."""
        require("imagecodecs", "tiff")
        require("isal.isal_zlib", "tiff")
        refused, sides = [], []
        for dim, n in sizes.items():
            asked = request.chunks.get(dim, n) if request.chunks.keys() & sizes.keys() else None
            sides.append(_TILE if asked is None else ceil_div(min(asked, n), 16) * 16)
            if asked is not None and asked < n and asked % 16:
                refused.append(
                    f"A TIFF's tiles are multiples of 16, so chunks of {asked} became {sides[-1]}."
                )
        if request.compression not in (*_SCHEMES, "default"):
            refused.append(
                f'A TIFF cannot be compressed with {request.compression}, so it is deflated. Use "zstd".'
            )
        return cls(
            (sides[0], sides[1]), request.compression if request.compression in _SCHEMES else "gzip", refused
        )

    def halvings(self, sizes: Mapping[Hashable, int]) -> list[dict[Hashable, int]]:
        """The steps from level to level, until rows and columns of these sizes fit one tile."""
        across = max(map(ceil_div, sizes.values(), self.tile))
        return [dict.fromkeys(sizes, 2)] * (across - 1).bit_length()

    def takes_differences(self, dtype: np.dtype) -> bool:
        """Neighbours in an image of 16 bits are close, so their differences compress better, and sooner."""
        return self.compression is not None and dtype.kind in "iu" and dtype.itemsize == 2

    def encode(self, tile: np.ndarray) -> bytes:
        if self.compression is None:
            return tile.tobytes()
        codecs = require("imagecodecs", "tiff")
        if self.compression == "jpeg":
            colour = (
                {"colorspace": "rgb", "outcolorspace": "ycbcr", "subsampling": (2, 2)}
                if tile.shape[-1] == 3
                else {}
            )
            return bytes(codecs.jpeg8_encode(tile, level=_JPEG_QUALITY, **colour))
        if self.takes_differences(tile.dtype):
            tile = codecs.delta_encode(tile, axis=1)
        if self.compression == "zstd":
            return bytes(codecs.zstd_encode(tile, level=1))
        # ISA-L deflates 1.5 to 4 times as fast as libdeflate does, and its output is at most a tenth larger.
        return bytes(require("isal.isal_zlib", "tiff").compress(tile.reshape(-1).view(np.uint8), 1))


@dataclass(frozen=True)
class Image:
    """An array to write, and the tags that say what its cells are.

    Attributes:
        order: Its axes: those that count planes, then rows and columns.
        dtype: As stored. Booleans are packed into bits.
        planes: What the planes become: "pages", "samples" of one page, or samples "interleaved" in each tile.
        first_tags: For its first page only.
        nested: Whether its pages are levels of the first image's, which lists them as OME-TIFF wants.
    """

    cells: "ZarrArray | EncodedTiles"
    order: Sequence[int]
    dtype: np.dtype
    planes: str
    tags: Tags
    first_tags: Tags
    nested: bool = False

    @property
    def shape(self) -> Shape:
        return tuple(self.cells.shape[axis] for axis in self.order)

    def grid(self, tile: tuple[int, int]) -> Shape:
        """How many tiles it has along each axis."""
        *planes, rows, columns = self.shape
        down, across = ceil_div(rows, tile[0]), ceil_div(columns, tile[1])
        return (*(1 if self.planes == "interleaved" else n for n in planes), down, across)


def write_tiff(path: Path, images: Sequence[Image], encoding: Encoding) -> None:
    """The last image's tiles come first, so that a reader gets the coarsest overview with the header."""
    ranges = [np.zeros((2, *image.grid(encoding.tile)), np.int64) for image in images]
    depths = [math.prod(image.shape[:-2]) if image.planes == "interleaved" else 1 for image in images]
    sizes = (r[0].size * n * image.dtype.itemsize for r, n, image in zip(ranges, depths, images, strict=True))
    big = sum(sizes) * math.prod(encoding.tile) > _LARGEST_CLASSIC
    with path.open("wb") as file:
        file.seek(len(_header(images, ranges, encoding, big)))
        for image, found in reversed(list(zip(images, ranges, strict=True))):
            _append_tiles(file, image, encoding, found)
        file.seek(0)
        file.write(_header(images, ranges, encoding, big))


def _header(
    images: Sequence[Image], ranges: Sequence[np.ndarray], encoding: Encoding, big: bool
) -> bytearray:
    """All the directories. Their size does not depend on the values of `ranges`."""
    offset, count, wide = ("Q", "Q", "<u8") if big else ("I", "H", "<u4")
    width = struct.calcsize(offset)
    header = bytearray(b"II+\0\x08\0\0\0" if big else b"II*\0") + bytes(width)
    link = len(header) - width
    levels: dict[int, list[int]] = {}
    for image, found in sorted(zip(images, ranges, strict=True), key=lambda pair: not pair[0].nested):
        layout = dict(
            zip(
                (_LENGTH, _WIDTH, _TILE_LENGTH, _TILE_WIDTH), (*image.shape[-2:], *encoding.tile), strict=True
            )
        )
        shared = image.tags | {code: numbers(n, dtype="<u4") for code, n in layout.items()}
        shared[_COMPRESSION] = numbers(_SCHEMES[encoding.compression])
        if encoding.takes_differences(image.dtype):
            shared[_PREDICTOR] = numbers(2)
        pages = found.reshape(2, math.prod(image.shape[:-2]) if image.planes == "pages" else 1, -1)
        for page in range(pages.shape[1]):
            tags = ({} if page else image.first_tags) | shared
            tags |= {
                _OFFSETS: numbers(pages[0, page], dtype=wide),
                _COUNTS: numbers(pages[1, page], dtype=wide),
            }
            if image.nested:
                levels.setdefault(page, []).append(len(header))
            else:
                tags |= {_SUB_IFDS: numbers(levels[page], dtype=wide)} if levels else {}
                struct.pack_into(f"<{offset}", header, link, len(header))
            header += struct.pack(f"<{count}", len(tags))
            end, values = len(header) + len(tags) * (4 + 2 * width), bytearray()
            link = link if image.nested else end
            for code, (kind, n, value) in sorted(tags.items()):
                inline = len(value) <= width
                header += struct.pack(f"<HH{offset}", code, kind, n)
                header += (
                    value.ljust(width, b"\0")
                    if inline
                    else struct.pack(f"<{offset}", end + width + len(values))
                )
                values += b"" if inline else value + bytes(len(value) % 2)
            header += bytes(width) + values
    return header


def _append_tiles(file: BinaryIO, image: Image, encoding: Encoding, ranges: np.ndarray) -> None:
    if isinstance(image.cells, EncodedTiles):
        return image.cells.append_to(file, ranges)
    block = _block(image, image.cells, encoding.tile)
    at_once = max(1, min(2 * cpu_count() + 1, _MOST_IN_FLIGHT // (math.prod(block) * image.dtype.itemsize)))
    read = image.cells.read

    def encoded(box: Box) -> list[tuple[Shape, bytes]]:
        return _encoded(image, encoding, box, read(tuple(box[i] for i in np.argsort(image.order))))

    for tiles in in_order(encoded, Tiling(whole(image.shape), block), at_once):
        for at, data in tiles:
            ranges[0][at], ranges[1][at] = file.tell(), len(data)
            file.write(data)


def _block(image: Image, cells: ZarrArray, tile: tuple[int, int]) -> Shape:
    """Whole tiles and, as far as a shard's size allows, whole chunks; along a row first."""
    shape = image.shape
    *depths, rows, columns = (min((cells.chunks or ())[axis], cells.shape[axis]) for axis in image.order)
    block = [*depths, ceil_div(rows, tile[0]) * tile[0], ceil_div(columns, tile[1]) * tile[1]]
    least = _LEAST_BLOCK // image.dtype.itemsize
    for axis in range(len(depths)):
        fitting = max(1, block[axis] * max(math.prod(cells.shard), least) // math.prod(block))
        block[axis] = shape[axis] if image.planes == "interleaved" else min(block[axis], fitting)
    block[-1] *= max(1, min(least // math.prod(block), ceil_div(shape[-1], block[-1])))
    return tuple(block)


def _tile_shape(image: Image, encoding: Encoding) -> Shape:
    return (*(n if image.planes == "interleaved" else 1 for n in image.shape[:-2]), *encoding.tile)


def _encoded(image: Image, encoding: Encoding, box: Box, values: np.ndarray) -> list[tuple[Shape, bytes]]:
    """The position and the bytes of each tile in `box`, whose `values` have the array's own order of axes."""
    values = values.transpose(image.order)
    side, tiles = _tile_shape(image, encoding), []
    for part in Tiling(box, side):
        cells = values[relative(part, box)]
        cells = cells.reshape(-1, *cells.shape[-2:])
        tile = np.zeros((*encoding.tile, len(cells)), image.dtype.newbyteorder("<"))
        # One sample at a time: NumPy would copy all together in runs as short as a pixel.
        for sample, plane in enumerate(cells):
            tile[: plane.shape[0], : plane.shape[1], sample] = plane
        if encoding.compression == "jpeg":  # A step to black would ring into the image.
            tile[:, cells.shape[2] :] = tile[:, cells.shape[2] - 1 : cells.shape[2]]
            tile[cells.shape[1] :] = tile[cells.shape[1] - 1]
        at = tuple(span.start // n for span, n in zip(part, side, strict=True))
        tiles.append((at, encoding.encode(np.packbits(tile) if image.dtype == bool else tile)))
    return tiles


class EncodedTiles:
    """A sink whose shards are files of finished tiles, so that the TIFF is made by joining them.

    A shard has the length of each of its tiles, as little-endian 64-bit integers, and then the tiles, both in C order.
    """

    array, in_storage = None, True

    def __init__(
        self,
        folder: Location,
        shape: Shape,
        dtype: np.dtype,
        shard: Shape,
        image: Callable[[Any], Image],
        encoding: Encoding,
        resuming: bool,
    ) -> None:
        self.shape, self.dtype, self.shard = shape, dtype, shard
        self._folder = folder / f"tiles-1-{encoding.compression}"
        self._image, self._encoding = image(self), encoding
        self._earlier = EarlierKeys(self._folder) if resuming else None
        self._side = _tile_shape(self._image, encoding)

    @property
    def has_whole_tiles(self) -> bool:
        sides = zip(self._image.order, self._side, strict=True)
        return all(
            self.shard[axis] % side == 0 or self.shard[axis] >= self.shape[axis] for axis, side in sides
        )

    def _shards(self, box: Box) -> Iterator[tuple[str, Box, Box]]:
        """The key of each shard in `box`, its cells, and those with the image's order of axes."""
        for at in tiles_touching(box, self.shard):
            cells = tuple(
                slice(i * s, min(i * s + s, n)) for i, s, n in zip(at, self.shard, self.shape, strict=True)
            )
            yield ".".join(map(str, at)), cells, tuple(cells[axis] for axis in self._image.order)

    def write(self, box: Box, values: np.ndarray) -> None:
        for key, cells, turned in self._shards(box):
            if not self.stored(cells).all():
                self._store(key, turned, values[relative(cells, box)])

    def _store(self, key: str, turned: Box, values: np.ndarray) -> None:
        tiles = [data for _, data in _encoded(self._image, self._encoding, turned, values)]
        self._folder.put_parts(key, [np.array(list(map(len, tiles)), "<i8").tobytes(), *tiles], sync=False)

    def stored(self, box: Box) -> np.ndarray:
        shards = list(self._shards(box))
        found = self._earlier.have([key for key, _, _ in shards]) if self._earlier else [False] * len(shards)
        for i, (key, _, turned) in enumerate(shards):
            if found[i] and self._folder.local:  # A power cut may have left a file short.
                path, count = self._folder.local / key, box_size(shrink(turned, self._side))
                found[i] = path.stat().st_size == 8 * count + np.fromfile(path, "<i8", count).sum()
        return np.reshape(found, box_shape(shrink(box, self.shard)))

    def append_to(self, file: BinaryIO, ranges: np.ndarray) -> None:
        """Put every tile in `file`, and its offset and length in `ranges`."""
        shards = list(self._shards(whole(self.shape)))
        values = in_order(lambda shard: self._folder.get(shard[0]) or b"", shards, 3)
        for (key, _, turned), stored in zip(shards, values, strict=True):
            places = shrink(turned, self._side)
            count = box_size(places)
            lengths = np.frombuffer(stored, "<i8", min(count, len(stored) // 8))
            if len(stored) != 8 * count + lengths.sum():
                raise OSError(
                    f"{self._folder / key} is missing or cut short. Resume the job to make it again."
                )
            starts = file.tell() + np.cumsum(lengths) - lengths
            ranges[(slice(None), *places)] = np.reshape([starts, lengths], (2, *box_shape(places)))
            file.write(memoryview(stored)[8 * count :])
