"""Reading through tensorstore in a forked child, through its helper process."""

import sys

import pytest
from scripts import run_script

SCRIPT = """
import os, signal, sys, time, traceback
import numpy as np, psutil, zarr, tensorstore as ts
from tilewise.storage.sources.lazy import lazy_variable
from tilewise.storage.sources.wrapping import as_source
from tilewise.runtime.sidecar import call_unforked

zarr.create_array("in", data=np.arange(40).reshape(8, 5), chunks=(1, 5))
rows = lazy_variable(as_source(ts.open({"driver": "zarr3", "kvstore": f"file://{os.getcwd()}/in"}).result()), "yx")
assert rows[0, 0] == 0

def interrupted():
    def interrupt(*_):
        raise KeyboardInterrupt
    signal.signal(signal.SIGALRM, interrupt)
    psutil.Process().children()[0].suspend()  # So that the read is still waiting when the alarm comes.
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    try:
        rows[1].values
    except KeyboardInterrupt:
        for helper in psutil.Process().children():
            helper.resume()
    else:
        raise AssertionError("not interrupted")

def killed():
    psutil.Process().children()[0].kill()

def dying_again():
    try:
        call_unforked(os._exit, 1)
    except OSError as error:
        assert "died twice" in str(error)
    else:
        raise AssertionError("no error")

if child := os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
try:
    assert rows[0, 0] == 0
    globals()[sys.argv[1]]()
    assert [rows[i].values[0] for i in range(2, 8)] == [10, 15, 20, 25, 30, 35]
    assert len(psutil.Process().children()) == 1
except BaseException:
    traceback.print_exc()
    os._exit(1)
os._exit(0)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="there is no fork")
@pytest.mark.parametrize(
    "mishap", ["interrupted", pytest.param("killed", marks=pytest.mark.slow), "dying_again"]
)
def test_later_reads_are_right(tmp_path, mishap):
    run_script(SCRIPT, mishap, cwd=tmp_path)
