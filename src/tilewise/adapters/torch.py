"""PyTorch datasets over `Windows` and `Table`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tilewise.geometry.permutation import derive_key
from tilewise.jobs.batches.batch import Batch
from tilewise.jobs.batches.passes import Batched, Batches, item_number
from tilewise.runtime.budget import parse_memory, whole_number
from tilewise.runtime.extras import require

torch = require("torch", "torch")


def _require_source(source: Any) -> Batched:
    if not isinstance(source, Batched):
        raise TypeError(f"Expected tw.windows(data, size) or a tw.Table, not a {type(source).__name__}.")
    return source


def _tensor(value: Any) -> Any:
    """Text, bytes and dates have no tensor type, and stay as they are."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return torch.from_numpy(value)
    return value.item() if isinstance(value, np.str_) else value


def _rows(data: Any) -> Sequence[Any]:
    """A batch's items. Going column by column is a third quicker than walking the dicts for each item."""
    if isinstance(data, dict):
        return [dict(zip(data, row, strict=True)) for row in zip(*map(_rows, data.values()), strict=True)]
    if isinstance(data, np.ndarray) and data.dtype.kind in "biufc":
        return [torch.from_numpy(data[i, ...]) for i in range(len(data))]
    return [_tensor(value) for value in data]


def _items(batch: Batch, transform: Callable[[Any], Any] | None) -> Iterator[Any]:
    for number, item in zip(batch.index, _rows(batch.data), strict=True):
        try:
            item = item if transform is None else transform(item)
        except Exception as error:
            error.add_note(f"Raised by the transform, for item {number}.")
            raise
        yield item


class MapDataset(torch.utils.data.Dataset):  # type: ignore[name-defined]
    """Windows or rows by number. A `DataLoader` reads each batch in one call.

    Under a shuffling `DataLoader`, a source larger than `memory` has a chunk decoded for nearly every item;
    `IterableDataset` is for those.

    Args:
        source: `Windows` or a `Table`.
        transform: Applied to each item: a tensor, or a dict of them for a `Dataset`, a dict or a `Table`.
        memory: The budget for decoded chunks in each worker. Default: 1 GiB.
    """

    def __init__(
        self, source: Any, transform: Callable[[Any], Any] | None = None, *, memory: int | str | None = None
    ) -> None:
        self._count, self._transform = len(_require_source(source)), transform
        self._reader = source._reader(1, parse_memory(memory))

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        index = np.array([item_number(i, self._count, "item") for i in indices], np.int64)
        return list(_items(self._reader.start(index).finish(), self._transform))


class IterableDataset(torch.utils.data.IterableDataset):  # type: ignore[name-defined]
    """Every window or row once an epoch, shared among `DataLoader` workers and distributed ranks.

    Args:
        source: `Windows` or a `Table`.
        transform: Applied to each item: a tensor, or a dict of them for a `Dataset`, a dict or a `Table`.
        shuffle: Mix as many random chunks at a time as `memory` holds.
        seed: With it, the order depends on the epoch alone. Several ranks need one to shuffle.
        epoch: The first epoch; `set_epoch` changes it.
        drop_last: Where ranks cannot share the items equally, drop up to `world_size - 1` instead of
            repeating as many.
        rank: Default: this process's in `torch.distributed`, or 0.
        world_size: Default: that of `torch.distributed`, or 1.
        memory: The budget for decoded chunks in each worker. Default: 1 GiB.
        scratch: As in `Windows.batches`. All workers and epochs share one copy.
    """

    def __init__(
        self,
        source: Any,
        transform: Callable[[Any], Any] | None = None,
        *,
        shuffle: bool = False,
        seed: int | None = None,
        epoch: int = 0,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        memory: int | str | None = None,
        scratch: Any = None,
    ) -> None:
        self._source, self._transform, self._seed, self._passes = _require_source(source), transform, seed, 0
        self._ranks = rank, world_size
        self._how: dict[str, Any] = {
            "shuffle": shuffle,
            "drop_last": drop_last,
            "memory": memory,
            "scratch": scratch,
        }
        # In shared memory, so that persistent workers see `set_epoch`.
        self._epoch = torch.tensor(whole_number("epoch", epoch, 0)).share_memory_()
        self._batches(seed)

    def set_epoch(self, epoch: int) -> None:
        """Call this before each epoch, on every rank, for a new order from the same seed."""
        self._epoch.fill_(whole_number("epoch", epoch, 0))

    def _rank(self) -> tuple[int | None, int | None]:
        rank, world_size = self._ranks
        if (group := torch.distributed).is_available() and group.is_initialized():
            rank = group.get_rank() if rank is None else rank
            world_size = group.get_world_size() if world_size is None else world_size
        return rank, world_size

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_ranks": self._rank()}  # A spawned worker is in no process group.

    def _batches(self, seed: int | None) -> Batches:
        rank, world_size = self._rank()
        ranks: dict[str, Any] = {"rank": rank or 0, "world_size": 1 if world_size is None else world_size}
        return self._source.batches(1, seed=seed, epoch=int(self._epoch), **ranks, **self._how)

    def __len__(self) -> int:
        return len(self._batches(self._seed))

    def __iter__(self) -> Iterator[Any]:
        worker, seed = torch.utils.data.get_worker_info(), self._seed
        self._passes += 1
        if seed is None and worker is not None and (self._rank()[1] or 1) == 1:
            # The loader draws one seed for all its workers; persistent ones keep it from epoch to epoch.
            seed = derive_key(worker.seed - worker.id, self._passes)
        for batch in self._batches(seed)._part(*((worker.id, worker.num_workers) if worker else (0, 1))):
            yield from _items(batch, self._transform)
