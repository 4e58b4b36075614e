"""Each module with a `run(report)` function is a suite. See CONTRIBUTING.md."""
