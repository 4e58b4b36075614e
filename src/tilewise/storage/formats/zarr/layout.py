"""Chunks, shards and codecs of the arrays that we write."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numcodecs
from zarr import codecs

from tilewise.geometry.boxes import Shape, ceil_div, grow
from tilewise.runtime.checks import require_fits

COMPRESSIONS = ("zstd", "gzip", "blosc", None)

NESTED_KEYS: Any = {"name": "v2", "separator": "/"}

_CHUNK_BYTES = 2**20
_FEWEST_SHARDS = 8
#: Up to these bytes in a chunk and chunks in a shard, they may reach past the array.
_LARGEST_LOOSE_CHUNK, _MOST_LOOSE_CHUNKS = 2**24, 2**18
_INDEX_ENTRY = 16


def compressors(compression: str | None, zarr_format: int) -> Any:
    """For `zarr.create_array`. Without a checksum, a flipped bit would pass for data."""
    if zarr_format == 2:
        older = {
            "zstd": numcodecs.Zstd(level=1),  # `ZarrArray` adds its checksums.
            "gzip": numcodecs.GZip(level=1),
            "blosc": numcodecs.Blosc("lz4", 5, numcodecs.Blosc.SHUFFLE),
        }
        return older[compression] if compression else None
    newer = {
        "zstd": codecs.ZstdCodec(level=1),
        "gzip": codecs.GzipCodec(level=1),
        "blosc": codecs.BloscCodec(cname="lz4", clevel=5, shuffle="shuffle"),
    }
    return [*([newer[compression]] if compression else []), codecs.Crc32cCodec()]


def choose_layout(
    shape: Shape,
    itemsize: int,
    shard_bytes: int,
    chunks: Mapping[int, int] | str | None = None,
    shards: Mapping[int, int] | str | None = "auto",
    order: Sequence[Sequence[int]] | None = None,
) -> tuple[Shape, Shape | None]:
    """The chunk and shard shapes, given what the user asked for by axis.

    Args:
        chunks: An axis that this leaves out is whole.
        shards: An axis that this leaves out has one chunk. None for no shards.
        order: Groups of axes. Defaults grow to near cubes in one group before the next.
    """
    shape = tuple(max(n, 1) for n in shape)

    def grown(unit: Shape, size: int, within: Shape = shape) -> Shape:
        for axes in order or [range(len(shape))]:
            unit = grow(unit, within, size // itemsize, axes)
        return unit

    asked = shards if isinstance(shards, Mapping) else {}
    if isinstance(chunks, Mapping):
        chunk = tuple(chunks.get(axis, asked.get(axis, n)) for axis, n in enumerate(shape))
    else:
        within = tuple(asked.get(axis, n) for axis, n in enumerate(shape))
        chunk = grown((1,) * len(shape), min(_CHUNK_BYTES, shard_bytes), within)
        chunk = tuple(_divisor(asked[axis], c) if axis in asked else c for axis, c in enumerate(chunk))
    if shards is None or not shape:
        return chunk, None
    if not isinstance(shards, Mapping):
        # A shard is the least that a task writes, so even a small array gets several.
        share = max(math.prod(shape) * itemsize // _FEWEST_SHARDS, _CHUNK_BYTES)
        return chunk, grown(chunk, min(shard_bytes, share, 4096 * math.prod(chunk) * itemsize))
    shard = tuple(shards.get(axis, c) for axis, c in enumerate(chunk))
    if any(s % c for s, c in zip(shard, chunk, strict=True)):
        fix = tuple(ceil_div(s, c) * c for s, c in zip(shard, chunk, strict=True))
        raise ValueError(f"shards {shard} must be whole multiples of chunks {chunk}, such as {fix}.")
    return chunk, shard


def trimmed(shape: Shape, itemsize: int, chunk: Shape, shard: Shape | None) -> tuple[Shape, Shape | None]:
    """Cut a huge chunk or shard down to the array, as for `chunks=10**6`.

    A chunk is decoded whole, and a shard's index lists all its chunks, also those past the array's end.
    """
    fitted = chunk
    if math.prod(chunk) * itemsize > _LARGEST_LOOSE_CHUNK:
        fitted = tuple(min(c, max(n, 1)) for c, n in zip(chunk, shape, strict=True))
    if shard is None or (fitted == chunk and math.prod(shard) // math.prod(chunk) <= _MOST_LOOSE_CHUNKS):
        return fitted, shard
    covering = [ceil_div(max(n, 1), c) * c for n, c in zip(shape, fitted, strict=True)]
    return fitted, tuple(map(min, shard, covering))


def require_writable(itemsize: int, chunk: Shape, shard: Shape | None) -> None:
    """tensorstore aborts the process when it cannot allocate."""
    index = _INDEX_ENTRY * math.prod(shard or chunk) // math.prod(chunk)
    what = f"Writing chunks of {chunk}" + (f" in shards of {shard}" if shard else "")
    require_fits(2 * (math.prod(chunk) * itemsize + index), what, "Use smaller chunks, and fewer in a shard.")


def _divisor(n: int, near: int) -> int:
    """The least divisor of `n` that is at least `near`."""
    return next(n // parts for parts in range(max(n // near, 1), 0, -1) if n % parts == 0)
