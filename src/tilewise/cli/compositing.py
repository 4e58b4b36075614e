"""The sources and the mask of `tilewise composite`."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

import tilewise as tw
from tilewise.cli.shared import mask_from
from tilewise.cli.values import number
from tilewise.storage.listing import listed
from tilewise.storage.stores.location import Location


def _band_of(where: str | None) -> str | None:
    """The band that `--where scl=4,5,6` names."""
    return where.partition("=")[0].strip() if where and "=" in where and not os.path.exists(where) else None


def dated(
    paths: Sequence[str],
    dim: str,
    bands: list[str] | None,
    where: str | None,
    bounds: Any,
    variable: str | None,
    unpack: bool,
    grid: dict[str, Any],
) -> Any:
    """All dates as one array. `grid` has the keywords of `tw.resample`."""
    options = {"unpack": unpack, "storage_options": grid["storage_options"]}
    files = [file for text in paths for file in listed(text, grid["storage_options"])]
    if all(Location.of(file).name.lower().endswith(("json", ".jsonl")) for file in files):
        needed = bands and list(dict.fromkeys(filter(None, [*bands, _band_of(where)])))
        return tw.stac(files, needed, bounds=bounds, unpack=unpack, **grid)
    if bounds is not None:
        raise ValueError("--bounds is for STAC items. For files, give --like.")
    like = grid["like"]
    if grid["crs"] is not None or grid["spacing"] is not None:
        first = tw.open(files[0], variable, **options)
        like = tw.resample(first, crs=grid["crs"], spacing=grid["spacing"], method="nearest")
    if like is None and grid["method"]:
        like = "finest"
    return tw.stack(files, dim, variable=variable, like=like, method=grid["method"], **options)


def selection(cube: Any, bands: list[str] | None, where: str | None, storage: Any) -> tuple[Any, Any]:
    """The bands to reduce, and the cells that count."""
    labels = {str(label): label for label in cube["band"].values} if "band" in cube.dims else {}
    flags = _band_of(where)
    if unknown := [name for name in (*(bands or ()), flags) if name is not None and name not in labels]:
        raise ValueError(f"There is no band {unknown[0]!r}. The source has {list(labels)}.")
    if where is not None and flags is not None:
        kept = [number(text) for text in where.partition("=")[2].split(",")]
        counted = tw.apply(
            partial(np.isin, test_elements=kept),
            cube.sel(band=labels[flags]),
            over=cube.dims[:1] + cube.dims[-2:],
        )
        bands = bands or [name for name in labels if name != flags]
    else:
        counted = mask_from(where, storage)
    return cube.sel(band=[labels[name] for name in bands]) if bands else cube, counted
