import errno
import os
import shutil
import threading
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# No test may ask a cloud's metadata service for credentials, or report usage.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["MPLBACKEND"] = "Agg"

settings.register_profile(
    "quick", max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=1500, derandomize=False)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(scope="session")
def real_data():
    """The folder of real files that are not part of the repository."""
    folder = Path(os.environ.get("TILEWISE_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("no folder of real files; set TILEWISE_DATA to one")
    return folder


class Traffic:
    """How often each Zarr chunk was decoded and each shard written, by the array's path and the position."""

    def __init__(self):
        self.decoded, self.written, self.fail_after = Counter(), Counter(), None

    def of(self, counter, path):
        return {at: n for (where, at), n in counter.items() if where == str(path)}

    def clear(self):
        self.decoded.clear()
        self.written.clear()
        self.fail_after = None


@pytest.fixture
def traffic(monkeypatch):
    return count_traffic(monkeypatch)


def count_traffic(monkeypatch):
    """Counts this process's Zarr reads and writes. Writes fail as on a full disk after `fail_after` shards."""
    from tilewise.geometry.boxes import tiles_touching
    from tilewise.storage.sources.zarr import ZarrArray
    from tilewise.storage.stores import bulk

    seen, lock, read, write = Traffic(), threading.Lock(), bulk.read, ZarrArray._store

    def counted_read(target, boxes):
        chunk = bulk._array(target).chunk_layout.read_chunk.shape
        with lock:
            seen.decoded.update((target.url, at) for box in boxes for at in tiles_touching(box, chunk))
        return read(target, boxes)

    def counted_write(array, parts):
        for part in parts:
            with lock:
                if seen.fail_after is not None and seen.written.total() >= seen.fail_after:
                    raise OSError(errno.ENOSPC, "No space left on device")
                seen.written.update((array.location.url, at) for at in tiles_touching(part[0], array.shard))
            write(array, [part])

    monkeypatch.setattr(bulk, "read", counted_read)
    monkeypatch.setattr(ZarrArray, "_store", counted_write)
    return seen


@pytest.fixture
def stored_fixture(tmp_path):
    """Unpacks one of the stores that earlier releases wrote."""

    def unpack(name):
        shutil.unpack_archive(Path(__file__).parent / "fixtures" / f"{name}.zip", tmp_path / name)
        return tmp_path / name

    return unpack
