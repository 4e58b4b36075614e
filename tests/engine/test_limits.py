"""Budgets that are too small, absurd sizes, and keywords that do nothing."""

import inspect
import re
import tracemalloc

import numpy as np
import pytest
import zarr
from scenes import noise, placed

import tilewise as tw

CELLS = noise((64, 64))


@pytest.fixture
def deep(tmp_path):
    """32 of its windows take 400 MB."""
    return tw.windows(
        zarr.create_array(tmp_path / "in", shape=(768, 512, 512), dtype="f4", chunks=(8, 64, 64)), (64, 64)
    )


def test_the_default_batch_shrinks_and_planning_keeps_to_the_budget(deep, tmp_path):
    seen, how = [], {"memory": "120MB", "out": tmp_path / "out"}

    def model(batch):
        seen.append(len(batch))
        return batch[:, 0]

    tracemalloc.start()
    plan = tw.plan(tw.predict, model, deep, **how)
    with pytest.raises(ValueError, match="or a smaller batch_size"):
        tw.plan(tw.predict, model, deep, batch_size=32, **how)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert seen == [1, 1] and max(peak, plan.memory) <= 120e6
    assert tw.plan(tw.detect, model, deep, memory="120MB").memory <= 120e6


@pytest.mark.parametrize("how", [{"batch_size": 32}, {}, {"overviews": "mode"}, {"mask": "valid"}])
def test_the_least_that_works_for_instances_does(tmp_path, how):
    w = tw.windows(placed(np.zeros((3000, 3000), "i4")), 256, overlap=32)

    def plan(memory):
        return tw.plan(
            tw.predict, lambda b: b, w, blend="instances", out=tmp_path / "o", memory=memory, **how
        )

    with pytest.raises(ValueError, match="too small") as refusal:
        plan("1MB")
    least, advice = re.search(r'works is (\d+) bytes: pass memory="(\w+)"', str(refusal.value)).groups()
    assert plan(int(least)).memory <= int(least) and plan(advice)


def nested_metadata(folder, depth):
    zarr.create_array(folder, data=CELLS, attributes={"a": "here"})
    text = (folder / "zarr.json").read_text()
    (folder / "zarr.json").write_text(text.replace('"here"', "[" * depth + "]" * depth))
    return folder


ABSURD = [
    ("gap", lambda _: tw.windows(CELLS, 4).split({"a": 0.5, "b": 0.5}, block=16, gap=10**9)),
    ("gap", lambda _: tw.windows(CELLS, 4).split({"a": 0.5, "b": 0.5}, block=16, gap=10**6)),
    ("n=", lambda _: tw.windows(CELLS, 4).random(10**10)),
    ("halo", lambda _: tw.windows(CELLS, 4, halo=10**5)),
    ("size", lambda _: tw.windows(CELLS, 10**30, edge="pad")),
    ("min_size", lambda _: tw.label(CELLS, min_size=10**30)),
    *[
        (
            "spacing",
            lambda _, step=step, crs=crs: tw.resample(placed(CELLS), spacing=step, crs=crs, method="mean"),
        )
        for step in (1e-5, 1e9, 1e300)
        for crs in (None, 32619)
    ],
    ("spacing", lambda _: tw.mosaic([placed(CELLS)] * 2, spacing=1e-5, method="mean")),
    ("spacing", lambda _: tw.mosaic([placed(CELLS)] * 2, spacing=1e300, method="mean")),
    ("zarr.json is nested", lambda folder: tw.open(nested_metadata(folder, 600))),
    ("zarr.json is nested", lambda folder: tw.open(nested_metadata(folder, 10**5))),
]


@pytest.mark.parametrize(("name", "call"), ABSURD)
def test_absurd_sizes_are_refused_by_name(tmp_path, name, call):
    with pytest.raises(ValueError, match="and the most is") as refusal:
        call(tmp_path / "a")
    assert name in str(refusal.value)


@pytest.mark.parametrize("job", [tw.stats, tw.objects])
@pytest.mark.parametrize(
    "keyword", [{"chunks": 8}, {"shards": 8}, {"compression": "gzip"}, {"zarr_format": 2}]
)
def test_keywords_for_zarr_are_warned_of_where_none_is_stored(job, keyword):
    with pytest.warns(UserWarning, match=f"so {next(iter(keyword))} will have no effect"):
        job(CELLS, **keyword)


def test_public_functions_say_what_they_return():
    for name in tw.__all__:
        if inspect.isfunction(function := getattr(tw, name)) and name != "open":
            assert not re.fullmatch(
                r"typing.Any|.*\bJob\b.*", str(inspect.signature(function).return_annotation)
            ), name
