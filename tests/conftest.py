import os
import shutil
from pathlib import Path

import pytest
from counting import count_traffic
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


@pytest.fixture
def traffic(monkeypatch):
    return count_traffic(monkeypatch)


@pytest.fixture
def stored_fixture(tmp_path):
    """Unpacks one of the stores that earlier releases wrote."""

    def unpack(name):
        shutil.unpack_archive(Path(__file__).parent / "fixtures" / f"{name}.zip", tmp_path / name)
        return tmp_path / name

    return unpack


@pytest.fixture(autouse=True)
def cutting_with_kernels(monkeypatch):
    """A process's first windows are cut by NumPy. No test may depend on its place in the run."""
    monkeypatch.setattr("tilewise.jobs.windows.reading.cutter.Cutter._cut_so_far", 2.0)
