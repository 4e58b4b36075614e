"""Reading shapes and one of their fields, from a vector file or a GeoDataFrame."""

import json
import os
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tilewise.runtime.extras import is_instance, require
from tilewise.runtime.warning import ignoring
from tilewise.storage.stores.location import Location


@dataclass(frozen=True)
class Shapes:
    """`geometries` are shapely's, or None. `values` has the field's, and `crs` is text."""

    title: str
    geometries: np.ndarray
    values: pd.Series | None
    crs: str | None
    files: tuple[Location, ...] = ()


def read_shapes(shapes: Any, field: str | None) -> Shapes:
    if isinstance(shapes, str | os.PathLike):
        return _from_file(Location.of(shapes), field)
    if is_instance(shapes, "geopandas", "GeoSeries"):
        shapes = shapes.to_frame("geometry")
    if not is_instance(shapes, "geopandas", "GeoDataFrame"):
        raise TypeError(
            f"shapes must be the path of a vector file or a GeoDataFrame, not a {type(shapes).__name__}."
        )
    title = "The GeoDataFrame"
    _require_field(title, field, [name for name in shapes.columns if name != shapes.geometry.name])
    values = None if field is None else shapes[field].reset_index(drop=True)
    return Shapes(title, np.asarray(shapes.geometry.values), values, shapes.crs and shapes.crs.to_wkt())


def _require_field(title: str, field: str | None, known: list[str]) -> None:
    if field is not None and field not in known:
        raise ValueError(f"{title} has no field {field!r}. It has {known}.")


def _from_file(location: Location, field: str | None) -> Shapes:
    pyogrio, shapely = require("pyogrio", "geo"), require("shapely", "geo")
    if location.local is None:
        raise ValueError(f"Shapes are read only from disk. Download {location}.")
    if not location.path.exists():
        raise FileNotFoundError(f"{location} does not exist.")
    try:
        source = _for_gdal(location.path)
        # Open rings are closed below, and a measure is not needed.
        with ignoring("Non closed ring|Measured .M. geometry"):
            layers = {
                i: name for i, (name, kind) in enumerate(pyogrio.list_layers(source)) if kind is not None
            }
            if len(layers) != 1:
                raise ValueError(
                    f"{location} has {len(layers)} layers of shapes: {list(layers.values())}. "
                    "Pass one, as geopandas.read_file(path, layer=name)."
                )
            (layer,), columns = layers, [] if field is None else [field]
            meta, _, stored, found = pyogrio.raw.read(source, layer, columns=columns, datetime_as_string=True)
            if len(stored) and field is not None and not len(found):
                _require_field(str(location), field, pyogrio.read_info(source, layer)["fields"].tolist())
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 9, 0) :][:20]
        raise ValueError(
            f"The text in {location} is not UTF-8, as in {near!r}. "
            "Save it as UTF-8, or pass geopandas.read_file(path, encoding=…)."
        ) from None
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError, zipfile.BadZipFile) as error:
        raise OSError(f"{location} cannot be read as shapes: {error}") from None
    values = (
        None
        if field is None
        else pd.Series(found[0] if len(found) else [], dtype=None if len(found) else "u1")
    )
    if values is not None and len(found) and str(meta["dtypes"][0]).startswith(("int", "uint", "bool")):
        values = values.astype("Int64")  # With nulls, they came as floats.
    return Shapes(str(location), shapely.from_wkb(stored, on_invalid="fix"), values, meta["crs"], (location,))


def _for_gdal(path: Path) -> str | bytes:
    """GDAL takes JSON only as UTF-8, and looks for a Shapefile only at the top of a zip file."""
    if path.suffix.lower() in (".geojson", ".json"):
        stored = path.read_bytes()
        return stored.decode(json.detect_encoding(stored)).encode() or str(path)
    if path.suffix.lower() == ".shp":
        _require_whole_shapefile(path)
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            inner = [
                n for n in archive.namelist() if n.lower().endswith(".shp") and not n.startswith("__MACOSX")
            ]
        if len(inner) == 1:
            return f"/vsizip/{path}/{inner[0]}"
    return str(path)


def _require_whole_shapefile(path: Path) -> None:
    """GDAL reads the shapes that a truncated file lacks as empty ones. The header has its length in 16-bit words."""
    with path.open("rb") as file:
        length = 2 * int.from_bytes(file.read(28)[24:], "big")
    if (size := path.stat().st_size) < length:
        raise OSError(f"{path} is truncated: it has {size} bytes of {length}. Copy it again.")
