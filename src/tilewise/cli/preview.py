"""`tilewise preview`."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tilewise.cli.info import is_table
from tilewise.engine.inputs import take_input
from tilewise.jobs.table.api import Table
from tilewise.jobs.windows.thumbnail import north_is_last, plane_of, thumbnail
from tilewise.runtime.budget import whole_number
from tilewise.storage import opening
from tilewise.storage.formats.pyramids import multiscale
from tilewise.storage.stores.location import Location

_SHOWN_ROWS = 64


def png_path(text: str) -> Path:
    """Refusing other suffixes keeps swapped arguments from overwriting data."""
    path = Path(text).expanduser()
    if path.suffix.lower() != ".png":
        raise ValueError(f"The picture's name must end in .png, unlike {text!r}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def picture(data: Any, side: int) -> Image.Image:
    given = take_input(data)
    plane = plane_of(given.frame)
    pixels = thumbnail(next(iter(given.variables.values())), given.frame, plane, side)
    return Image.fromarray(pixels[::-1] if north_is_last(given.frame, plane[0]) else pixels)


def preview(
    path: str, variable: str | None, level: int | None, side: int, storage_options: Mapping[str, Any] | None
) -> Image.Image:
    location, side = Location.of(path, storage_options), whole_number("--size", side)
    if is_table(location):
        return _montage(Table(location), variable, side)
    if level is None and (pyramid := multiscale.describe(location)) is not None and pyramid["levels"]:
        plane = [axis for axis, name in enumerate(pyramid["axes"]) if name in ("y", "x")] or [-2, -1]
        sides = [max(coarser["shape"][axis] for axis in plane) for coarser in pyramid["levels"][1:]]
        level = sum(longest >= side for longest in sides)
    return picture(opening.open(location, variable, level=level or 0), side)


def _montage(table: Table, column: str | None, side: int) -> Image.Image:
    images = [path for path, f in table._fields.items() if len(f.shape) > 1 and f.dtype is not str]
    if not len(table) or not images or column not in (None, *images):
        raise ValueError(f"The table has {len(table)} rows, and its columns of images are {images}.")
    across = math.isqrt(min(len(table), _SHOWN_ROWS) - 1) + 1
    rows = np.linspace(0, len(table) - 1, min(len(table), _SHOWN_ROWS)).astype(int)
    tiles = [picture(table[column or images[0]][row], max(side // across, 1)) for row in rows]
    cell = tuple(map(max, zip(*(tile.size for tile in tiles), strict=True)))
    sheet = Image.new("RGBA", (cell[0] * across, cell[1] * math.ceil(len(tiles) / across)))
    for number, tile in enumerate(tiles):
        sheet.paste(tile, (number % across * cell[0], number // across * cell[1]))
    return sheet
