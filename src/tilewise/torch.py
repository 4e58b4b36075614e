"""PyTorch datasets over `Windows` and `Table`. They work under fork, spawn and forkserver."""

from tilewise.adapters.torch_datasets import IterableDataset, MapDataset

__all__ = ["IterableDataset", "MapDataset"]
