"""Random crops and statistics of many scenes. Opening the files is not counted.

The 30 scenes are 6 × 1098² uint16 in zstd tiles (434 MB), read with `memory="200MB"`, and an epoch is as many crops as
cover the ground once. The volumes are gzipped, 192 × 192 × 160, with 16 crops each in an epoch. Each library's loader
runs with 0 and 2 workers, and with one torch thread and all of them, for two whole epochs, and its best epoch counts.
The peers draw each crop from any scene. tilewise mixes as many scenes as its budget holds, so the table says how many a
batch has, and gives a first epoch whose budget lets all of them mix.
"""

import os
import subprocess
import sys
import tempfile
import warnings
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import monai
import nibabel
import numpy as np
import rasterio
import torch
import torchio
from torch.utils.data import DataLoader
from torchgeo.datasets import RasterDataset, stack_samples
from torchgeo.samplers import RandomGeoSampler

import tilewise as tw
from benchmarks.data import bulk, stored, terrain
from benchmarks.harness import race
from tests.scenes import placed, saved
from tilewise.torch import IterableDataset

TILED = {"tiled": True, "compress": "zstd", "predictor": 2}
CROPS = 30 * 1098**2 // 128**2
BANDS = {"B02": 10, "B03": 10, "B04": 10, "B08": 10, "B11": 20, "B12": 20}


def band(side, seed):
    return np.roll((terrain(side, side).values + 3000).astype("uint16"), 331 * seed, (0, 1))


def best(loader, rounds=2, workers=(0, 2)):
    """Seconds for an epoch of `loader(workers)`."""

    def epoch(batches, threads):
        torch.set_num_threads(threads)
        deque(batches, 0)

    # A worker always has one torch thread.
    choices = [(n, threads) for n in workers for threads in ([1] if n else [1, os.cpu_count()])]
    return min(race(*(partial(epoch, loader(n), threads) for n, threads in choices), rounds=rounds))


def epochs_of(crops, batch_size=32, **how):
    def loader(workers):
        dataset = IterableDataset(crops, shuffle=True, seed=0, **how)

        class Epochs(DataLoader):
            epoch = 0

            def __iter__(self):
                self.epoch += 1
                dataset.set_epoch(self.epoch)
                return super().__iter__()

        return Epochs(dataset, batch_size, num_workers=workers, persistent_workers=bool(workers))

    return loader


def torchgeo_epoch(make):
    def loader(workers):
        dataset = make()  # Forked workers must not inherit the files that another loader has opened.
        sampler = RandomGeoSampler(dataset, 128, CROPS)
        return DataLoader(dataset, 32, sampler=sampler, num_workers=workers, collate_fn=stack_samples)

    return best(loader)


class OneReadEach(torch.utils.data.Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return CROPS

    def __getitem__(self, index):
        scene, y, x = np.random.default_rng(index).integers([30, 971, 971])
        with rasterio.open(self.paths[scene]) as file:
            return file.read(window=((y, y + 128), (x, x + 128)))


def scenes(report, folder):
    cells = np.stack([band(1098, seed) for seed in range(6)])
    paths = [saved(placed(cells + i, 20_000 * i), folder / f"{i}.tif", **TILED) for i in range(30)]
    crops = tw.windows(paths, 128).random(CROPS)
    y, x = crops.origins[-1]
    np.testing.assert_array_equal(crops[-1], cells[:, y : y + 128, x : x + 128] + 29)

    def decode(path):
        with rasterio.open(path) as file:
            return file.read().size

    case, ours = "Random 128² crops of 30 six-band GeoTIFFs", best(epochs_of(crops, memory="200MB"))
    peer = torchgeo_epoch(partial(RasterDataset, folder))
    report.faster(case, "TorchGeo", ours, peer, 15)

    def scenes_in_a_batch(memory):
        return np.mean(
            [len(set(batch.scene)) for batch in crops.batches(32, shuffle=True, seed=0, memory=memory)]
        )

    def all_mixed():
        deque(epochs_of(tw.windows(paths, 128).random(CROPS), memory="1GB")(0), 0)

    detail = f"{scenes_in_a_batch('1GB'):.1f} when all crops mix"
    report.figure(case, "scenes in a batch of 32", round(scenes_in_a_batch("200MB"), 1), detail=detail)
    report.faster(
        "The same, all mixed in 1 GB, opening and a first epoch", "TorchGeo", *race(all_mixed, rounds=2), peer
    )
    report.faster(
        case,
        "one rasterio read a crop",
        ours,
        best(lambda n: DataLoader(OneReadEach(paths), 32, num_workers=n)),
        3,
    )
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        report.within(
            case, "decoding every file once", ours, *race(lambda: list(pool.map(decode, paths)), rounds=3), 2
        )


def band_files(report, folder):
    class BandFiles(RasterDataset):
        filename_glob, filename_regex = "*_B02.tif", r"\d+_(?P<band>B\d\d)"
        separate_files, all_bands = True, tuple(BANDS)

    for seed, (name, size) in enumerate(BANDS.items()):
        cells = band(10980 // size, seed)
        for i in range(30):
            saved(placed(cells + i, 20_000 * i, size=size), folder / f"{i}_{name}.tif", **TILED)
    stacks = [tw.stack(folder / f"{i}_*.tif", "band", like="finest", method="linear") for i in range(30)]
    ours = best(epochs_of(tw.windows(stacks, 128).random(CROPS), memory="200MB"))
    report.faster(
        "The same from band files at 10 m and 20 m",
        "TorchGeo",
        ours,
        torchgeo_epoch(partial(BandFiles, folder)),
        30,
    )


def volumes(report, folder):
    rng, files = np.random.default_rng(0), []
    for i in range(8):
        label = np.zeros((192, 192, 160), "uint8")
        label[20 + 9 * i :][:24, 70:100, 50:70] = 1
        image = (rng.normal(0, 20, label.shape) + 200 * label).astype("int16")
        files.append({name: str(folder / f"{name}{i}.nii.gz") for name in ("image", "label")})
        for name, cells in {"image": image, "label": label}.items():
            nibabel.Nifti1Image(cells, np.eye(4)).to_filename(files[-1][name])
    keys = ["image", "label"]
    steps = monai.transforms.Compose(
        [
            monai.transforms.LoadImaged(keys, ensure_channel_first=True),
            monai.transforms.FgBgToIndicesd("label"),
            monai.transforms.RandCropByPosNegLabeld(
                keys,
                "label",
                64,
                num_samples=16,
                fg_indices_key="label_fg_indices",
                bg_indices_key="label_bg_indices",
            ),
        ]
    )

    def by_monai(dataset):
        return best(
            lambda n: monai.data.DataLoader(
                dataset, batch_size=1, shuffle=True, num_workers=n, persistent_workers=bool(n)
            )
        )

    def by_torchio(workers):
        subjects = [
            torchio.Subject(image=torchio.ScalarImage(f["image"]), label=torchio.LabelMap(f["label"]))
            for f in files
        ]
        sampler = torchio.LabelSampler(64, "label", {0: 1, 1: 1})
        queue = torchio.Queue(torchio.SubjectsDataset(subjects), 64, 16, sampler, num_workers=workers)
        return torchio.SubjectsLoader(queue, batch_size=16)

    crops, case = tw.windows(files, 64).random(128, balance="label"), "Balanced 64³ crops of 8 NIfTI volumes"
    uncached = min(best(by_torchio), by_monai(monai.data.Dataset(files, steps)))
    ours = best(epochs_of(crops, 16, memory="73MB"))
    report.faster(f"{case}, twice the budget", "TorchIO or MONAI, uncached", ours, uncached, 3)
    cached = by_monai(monai.data.CacheDataset(files, steps, progress=False))
    report.faster(f"{case}, within the budget", "MONAI's CacheDataset", best(epochs_of(crops, 16)), cached, 1)


def zarr_store(report, folder):
    cells = band(8192, 0)
    store = stored(folder / "a", cells, 512, 2048, (16384, 8192))
    np.testing.assert_allclose(
        tw.stats(store, percentiles=[2, 98])["percentiles"], np.percentile(cells, [2, 98])
    )
    times = race(lambda: tw.stats(store, percentiles=[2, 98]), lambda: bulk(store).read().result())
    report.within("stats with percentiles, 16384 × 8192 uint16 in Zarr", "tensorstore's read", *times, 1.3)
    loader = epochs_of(tw.windows(store, 128), memory="100MB")
    report.within(
        "An epoch of that store on two forked workers",
        "no workers",
        best(loader, 3, [2]),
        best(loader, 3, [0]),
    )


def small_scenes(report, folder):
    first, found = (
        saved(
            placed(np.stack([band(96, seed) for seed in range(3)])), folder / "a.tif", **TILED
        ).read_bytes(),
        [],
    )
    for count in (1000, 10_000):
        (folder / str(count)).mkdir()
        for i in range(count):
            (folder / f"{count}/{i}.tif").write_bytes(first)
        code = f"""
import time, tilewise as tw
from benchmarks.harness import peak_of
def epoch(scenes):
    w = tw.windows(scenes, 64)
    return sum(len(batch.data) for batch in w.random(len(w)).batches(32, shuffle=True, memory="256MB"))
epoch([{str(folder / "a.tif")!r}] * 2)
start = time.perf_counter()
print(peak_of(lambda: epoch({str(folder / str(count))!r})), time.perf_counter() - start)
"""
        found.append([float(word) for word in subprocess.check_output([sys.executable, "-c", code]).split()])
    case = "10,000 scenes of 3 × 96², opening and one epoch"
    report.figure(case, "its budget of 256 MB, resident", found[1][0] / 256e6, "×", at_most=1.25)
    report.within(case, "1,000 scenes", found[1][1], found[0][1], 12)


def run(report):
    warnings.simplefilter("ignore")
    report.uses("torch", "torchgeo", "torchio", "monai", "rasterio")
    for cases in (scenes, band_files, volumes, zarr_store, small_scenes):
        with tempfile.TemporaryDirectory() as folder:
            cases(report, Path(folder))
