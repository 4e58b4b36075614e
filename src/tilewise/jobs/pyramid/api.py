"""`tw.pyramid`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import numpy as np

from tilewise.coords.frame import Frame
from tilewise.engine.arguments import held_by, one_of
from tilewise.engine.inputs import Variable, take_input
from tilewise.engine.options import Options, SharedButOut
from tilewise.engine.plans import Job, job
from tilewise.engine.stages import run_stages
from tilewise.geometry.boxes import box_size
from tilewise.jobs.downsample.cascade import Cascade
from tilewise.jobs.downsample.reduction import Reduction
from tilewise.jobs.downsample.stages import plan_work
from tilewise.jobs.pyramid import placing
from tilewise.jobs.pyramid.axes import Named, check_levels, choose_steps, name_axes, rulers
from tilewise.jobs.pyramid.extend import extend
from tilewise.jobs.pyramid.layout import LevelLayouts, level_rows
from tilewise.jobs.pyramid.placing import NewPyramid
from tilewise.storage.formats.known import file_format
from tilewise.storage.formats.pyramids import extras, multiscale, ome, webknossos
from tilewise.storage.formats.pyramids.levels import LABELS_MARK, Multiscale
from tilewise.storage.formats.zarr import documents
from tilewise.storage.formats.zarr.groups import check_name
from tilewise.storage.outputs.zarr import ZarrOutput
from tilewise.storage.sources.rearranged import Rearranged


@job
def pyramid(
    data: Any,
    out: Any = None,
    *,
    method: str | None = None,
    ignore: Any = "nodata",
    levels: int | None = None,
    factors: Any = None,
    axes: Any = None,
    voxel_size: Any = None,
    units: Any = None,
    layout: str = "ome-zarr",
    label: str | None = None,
    **shared: Unpack[SharedButOut],
) -> Any:
    """Write an array and its coarser levels, each from the one before, in one pass over it.

    Args:
        data: A path, a `DataArray`, or a NumPy, zarr, dask, h5py or tensorstore array.
        out: A path or `s3://` URL. Without it, the missing levels are added to the OME-Zarr image or
            webknossos layer at `data`.
        method: As in `downsample`. A `"mode"` pyramid of integers is marked as labels.
        ignore: As in `downsample`.
        levels: How many, counting the source. Default: until one fits a chunk.
        factors: The steps between levels, each one number or one for each spatial axis of the source.
            Default: double the finest axes, until voxels are near cubes.
        axes: A letter from `tczyx` for each axis, as in `"zyx"` or `"yxc"`. It is needed above two
            dimensions, unless the source names them.
        voxel_size: One number, or one for each spatial axis of the source. Default: from the coordinates.
        units: Of `voxel_size`, such as `"nm"`.
        layout: `"ome-zarr"` (0.5, or 0.4 with `zarr_format=2`) or `"webknossos"`.
        label: Attach `data` under this name to the image or dataset at `out`, matching its levels.
        **shared: `chunks`, `memory`, `if_exists` and the other keywords that every job takes.

    Returns:
        A list of the levels as lazy `DataArray`s, the finest first.
    """
    options = Options.of({**shared, "out": out})
    one_of("layout", layout, (ome.LAYOUT, webknossos.LAYOUT))
    levels = None if levels is None else check_levels(levels)
    if options.out is None:
        _refuse("adding levels to a pyramid", axes=axes, voxel_size=voxel_size, units=units, label=label)
        return options.fitting(partial(extend, data, method, ignore, levels, factors))
    if file_format(options.out) is not None:
        raise ValueError(
            f'A pyramid is a Zarr store, not a file like {options.out.name}. Use "name.ome.zarr".'
        )
    given = take_input(data, options.storage_options)
    if given.several:
        raise TypeError(f"A pyramid holds one array. Choose one of {list(given.variables)}.")
    ((name, variable),) = given.variables.items()
    dtype = variable.source.dtype
    if dtype.kind not in "biuf" or 0 in variable.source.shape:
        raise ValueError(f"A pyramid needs some numbers or booleans, not {dtype} of {given.frame.sizes}.")
    if label is not None and dtype.kind == "f":
        raise TypeError(f"Labels must be integers, not {dtype}. Convert them, or leave out label=.")
    reduction = Reduction.of(variable, "mode" if label is not None and method is None else method, ignore)
    kept = variable.is_labels and reduction.method not in ("mean", "median")
    labels = dtype.kind != "f" and (label is not None or reduction.method == "mode" or kept)

    image = None if label is None else _image_for(label, options)
    frame, named = name_axes(given.frame, axes, image)
    if image is not None and label is not None:
        _refuse("attaching labels", levels=levels, factors=factors, voxel_size=voxel_size, units=units)
        target = placing.attached(image, label, frame, named)
        options = replace(options, out=target.root, zarr_format=image.zarr_format)
        own = extras.of_labels(image.extras)
    else:
        assert options.out is not None
        measures = rulers(frame, named, voxel_size, units)
        if layout == ome.LAYOUT:
            target = placing.ome_image(options.out, options.zarr_format, frame, named, measures)
        else:
            layer = placing.layer_name(name, labels)
            target = placing.webknossos_layer(options.out, layer, options.zarr_format, frame, named, measures)
        placed = layout == ome.LAYOUT and not any(ruler.overruled for ruler in measures.values())
        flipped = [letter for letter, ruler in measures.items() if ruler.flipped and layout == ome.LAYOUT]
        own = _extras(frame, named, variable, flipped, placed) | ({"name": str(name)} if name else {})
    own["method"] = reduction.method
    stored = replace(target.pyramid, labels=labels, method=reduction.method, extras=own)
    target = replace(target, pyramid=stored)
    if dtype.kind == "b" and (label is not None or target.dataset is not None):
        dtype = np.dtype(np.uint8)
        reduction = replace(reduction, ignore=held_by(dtype, reduction.ignore))
    if target.dataset is not None:
        placing.require_webknossos_holds(target, dtype)

    cells = target.cells[0]
    layouts = LevelLayouts(target, dtype, options, named)
    if image is None:
        target = target.extended(choose_steps(stored, cells, layouts.chunk, named, factors, levels))
    order = [list(named).index(letter) if letter in named else None for letter in stored.names]
    shifted = tuple(slice(-s.start, s.stop - s.start) for s in cells)
    source = Rearranged.of(variable.source, order, shifted, dtype)
    cascade = Cascade(source, cells, target.steps, (), reduction)
    settings = given.geometry() | {"axes": "".join(named)}
    return options.fitting(partial(_writing, target, cascade, layouts, settings, given.frame, image))


def _refuse(doing: str, **keywords: Any) -> None:
    if given := [name for name, value in keywords.items() if value is not None]:
        raise ValueError(f"When {doing}, what is stored decides. Leave out {' and '.join(given)}.")


def _image_for(label: str, options: Options) -> Multiscale:
    check_name(label)
    assert options.out is not None
    if (image := multiscale.existing(options.out, any_layer=True)) is None:
        raise FileNotFoundError(
            f"There is no pyramid at {options.out} to attach {label!r} to. Write the image's first, or leave "
            "out label=."
        )
    if image.layout == webknossos.LAYOUT and placing.layer_name(label, True) != label:
        raise ValueError(f"{label!r} cannot name a webknossos layer. Use letters, digits, _ and -.")
    return image


def _extras(frame: Frame, named: Named, variable: Variable, flipped: list[str], placed: bool) -> Any:
    """Unless the levels are `placed` on the source's coordinates, its CRS would be wrong for them."""
    if not placed:
        frame = replace(frame, coords={n: v for n, v in frame.coords.items() if n != frame.grid_mapping})
    attrs = {key: value for key, value in variable.attrs.items() if (key, str(value)) != LABELS_MARK}
    nodata = variable.held_nodata
    return extras.pack(frame, named, flipped, attrs, nodata)


def _writing(
    target: NewPyramid,
    cascade: Cascade,
    layouts: LevelLayouts,
    settings: dict[str, Any],
    frame: Frame,
    image: Multiscale | None,
    options: Options,
) -> Job:
    stored, dataset, dtype = target.pyramid, target.dataset, cascade.source.dtype
    settings |= cascade.reduction.settings | {
        "layout": stored.layout,
        "levels": len(stored.levels),
        "factors": target.steps,
        "voxel_size": stored.levels[0].scale,
        "units": [axis.unit for axis in stored.axes],
        "origin": [stored.levels[0].translation, [span.start for span in cascade.cells]],
    }
    request = options.request("pyramid", settings, frame, cascade.source.locations())
    output = ZarrOutput(target.root, request, consolidate=False)

    inner = stored.location.url.removeprefix(target.root.url).lstrip("/")
    group = output.template.create_group(inner) if inner else output.template
    attributes = ome.attributes(stored, stored.location.name, attached=image is not None and dataset is None)
    group.attrs.update(attributes | {extras.ATTRIBUTE: stored.extras})
    for level, box in zip(stored.levels, target.cells, strict=True):
        group.create_array(level.location.name, **layouts.describe(box, output))
    sinks = tuple(output.sink(f"{inner}/{level.location.name}".lstrip("/")) for level in stored.levels)
    # webknossos wants to know a label layer's largest id.
    finds_largest = dataset is not None and stored.labels
    work = plan_work([replace(cascade, sinks=sinks, finds_largest=finds_largest)], options, "pyramid")

    def describe_layer(values: Iterator[Any]) -> None:
        largest = max(int(value["largest"]) for value in values) if finds_largest else None
        group.attrs[extras.ATTRIBUTE] = stored.extras | {"largest": largest}
        if dataset is not None and image is None:
            properties = dataset.with_new_layer(stored, cascade.cells, dtype, largest).properties
            output.add_file(webknossos.PROPERTIES, documents.encoded(properties))

    if dataset is not None:
        work.stages[0] = replace(work.stages[0], collect=describe_layer, keep=finds_largest)

    def run() -> list[Any]:
        run_stages(work.all_stages, options, output, work.copies.scratch)
        if image is not None and dataset is not None:
            webknossos.list_label(stored, cascade.cells, dtype)
        elif image is not None:
            ome.list_label(image, stored)
        return multiscale.all_levels(stored.location)

    details = {"out": stored.location, "layout": stored.layout, "axes": "".join(stored.names)}
    rows = {**details, "method": stored.method, **level_rows(0, target.cells, sinks)}
    written = sum(map(box_size, target.cells)) * dtype.itemsize
    return Job(partial(work.plan, "pyramid", written, rows), run)
