"""PyTorch datasets over `Windows` and `Table`. They work under fork, spawn and forkserver."""

from tilewise.adapters.torch import IterableDataset, MapDataset

__all__ = ["IterableDataset", "MapDataset"]
