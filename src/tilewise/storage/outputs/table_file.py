"""A table in one file: CSV, Parquet, GeoPackage or GeoJSON. Its tasks' values are kept in a hidden folder beside it."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tilewise.coords.earth.crs import crs_of
from tilewise.coords.frame import Frame
from tilewise.runtime.extras import require
from tilewise.storage.formats import journal, sidecar_record
from tilewise.storage.formats.journal import Found
from tilewise.storage.outputs.base import Output, Request
from tilewise.storage.outputs.zarr import replacing_foreign, work_beside
from tilewise.storage.stores.location import Location

_DRIVERS = {".gpkg": "GPKG", ".geojson": "GeoJSON"}
#: A spreadsheet takes text that starts with one of these for a formula.
_FORMULA = ("=", "+", "-", "@", "\t", "\r")
#: The table, and what gives a shapely geometry for each row.
Contents = tuple[pd.DataFrame, Callable[[], Any]]


class TableOutput(Output):
    """`contents` is called at the commit. `frame` has the CRS of its geometries."""

    def __init__(
        self, location: Location, request: Request, frame: Frame, contents: Callable[[], Contents]
    ) -> None:
        self._suffix, self._contents, self._crs = Path(location.name).suffix.lower(), contents, None
        if location.local is None or self._suffix not in (".csv", ".parquet", *_DRIVERS):
            raise ValueError(
                f"A table is written to a local .csv, .parquet, .gpkg or .geojson file, not {location}."
            )
        if self._suffix == ".parquet":
            require("pyarrow", "parquet")
        if self.has_geometry:
            require("pyogrio", "geo")
            self._crs = crs_of(frame) if frame.plane else None
            if self._crs is None:
                raise ValueError(
                    f"{location.name} needs a CRS, and the source has none. Write a .csv or .parquet file."
                )
        super().__init__(location, request)

    @property
    def has_geometry(self) -> bool:
        return self._suffix in _DRIVERS

    def _look(self) -> dict[Location, Found]:
        file, work = self.location, work_beside(self.location, "parts")
        if file.path.is_dir():
            raise FileExistsError(f"{file} is a folder. Remove it, or choose another out.")
        if work is not None and (self._if_exists == "resume" or not file.path.exists()):
            return {file.beside("parts"): work}
        if not file.path.exists():
            return {file: Found("absent")}
        return {file: Found("finished", journal.parse_record(sidecar_record.read(file), file))}

    def _doubts(self) -> list[str]:
        found = self._found.get(self.location)
        return [replacing_foreign(self.location)] if found == Found("finished") else []

    def _folders(self) -> list[Location]:
        return [self.location.beside("parts")]

    def _commit(self) -> None:
        (table, geometries), folder = self._contents(), self._folders()[0]
        path = folder.path / self.location.name
        path.unlink(missing_ok=True)
        if self._suffix == ".csv":
            _write_csv(table, path)
        elif self._suffix == ".parquet":
            table.to_parquet(path)
        else:
            _write_shapes(table.reset_index(), geometries(), self._crs, path, _DRIVERS[self._suffix])
        for name, content in sidecar_record.beside(
            self.location.path, path, json.dumps(self._record)
        ).items():
            Location.of(name.parent).put(name.name, content)
        path.replace(self.location.path.resolve())
        folder.remove()

    def read(self) -> pd.DataFrame:
        """What a finished run has written."""
        if self._suffix == ".csv":
            return pd.read_csv(self.location.path, index_col="id")
        if self._suffix == ".parquet":
            return pd.read_parquet(self.location.path)
        meta, _, _, columns = require("pyogrio.raw", "geo").read(self.location.path, read_geometry=False)
        # An empty GeoJSON has no fields.
        return pd.DataFrame({"id": []} | dict(zip(meta["fields"], columns, strict=True))).set_index("id")


def _as_text(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA) else value


def _write_csv(table: pd.DataFrame, path: Path) -> None:
    texts = {name: column.map(_as_text) for name, column in table.items() if column.dtype.kind in "OU"}
    table = table.assign(**texts).rename(columns=_as_text)
    # Without a mark at the start, Excel reads accents in the system's own encoding.
    plain = all(str(text).isascii() for some in (table.columns, *texts.values()) for text in some)
    table.to_csv(path, encoding="utf-8" if plain else "utf-8-sig")


def _write_shapes(table: pd.DataFrame, geometries: Any, crs: Any, path: Path, driver: str) -> None:
    columns = []
    for _, column in table.items():
        values = column.to_numpy()
        if values.dtype == np.uint64:  # GDAL's integers are signed.
            values = values.astype(np.int64) if values.max(initial=0) < 2**63 else values.astype(str)
        columns.append(values if values.dtype.kind in "biufM" else np.array(list(map(str, values)), object))
    shapely = require("shapely", "geo")
    options = {"RFC7946": "YES", "COORDINATE_PRECISION": "9"} if driver == "GeoJSON" else {}
    kind = geometries[0].geom_type if len(geometries) else "Unknown"
    names = np.array(list(map(str, table.columns)), object)
    how = {"driver": driver, "geometry_type": kind, "crs": crs.to_wkt(), "layer_options": options}
    require("pyogrio.raw", "geo").write(str(path), shapely.to_wkb(geometries), columns, names, **how)
