"""python -m benchmarks SUITE: run one suite, print its table and save its figures."""

import sys
from importlib import import_module

from benchmarks.harness import Report

if __name__ == "__main__":
    (suite,) = sys.argv[1:]
    report = Report(suite)
    import_module(f"benchmarks.{suite}").run(report)
    report.save()
