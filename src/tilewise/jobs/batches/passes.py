"""`.batches(…)` for windows and tables: order, ranks and resumable iteration."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol, Self

import numpy as np

from tilewise.geometry.boxes import ceil_div
from tilewise.geometry.permutation import derive_key, fresh_seed
from tilewise.jobs.batches.batch import Batch
from tilewise.runtime.budget import parse_memory, whole_number
from tilewise.runtime.prefetch import Pending, look_ahead

#: Positions in an epoch to item numbers.
Order = Callable[[np.ndarray], np.ndarray]

# A permutation costs about the same for one position as for this many.
_SLAB = 4096
_HANDY_BYTES = 2**21


class Reader(Protocol):
    """Reads batches within a budget. It pickles, and works after a fork."""

    #: Bytes of reads to keep under way beyond the batch in use; 0 for data in memory.
    ahead: int

    def shuffle(self, key: int) -> Order:
        """A permutation of all items that is cheap to read in that order."""

    def start(self, index: np.ndarray | range) -> Pending[Batch]:
        """Start reading the items with these valid, non-negative numbers."""


class Batched(Protocol):
    """What `Batches` and `tilewise.torch` need of `Windows` and `Table`."""

    def __len__(self) -> int: ...

    def _reader(self, n: int, memory: int | None) -> Reader:
        """For batches of up to `n` items. It refuses a budget that is too small."""


def item_number(index: Any, count: int, what: str) -> int:
    number = whole_number(f"A {what}'s number", index, None)
    if not -count <= number < count:
        raise IndexError(f"There is no {what} {number}: there are {count}.")
    return number % count


class Batches:
    """One rank's batches for one epoch. It has `len`, `[i]` and resumable iterators."""

    def __init__(
        self,
        items: Batched,
        n: int,
        *,
        shuffle: bool = False,
        seed: int | None = None,
        epoch: int = 0,
        drop_last: bool = False,
        rank: int = 0,
        world_size: int = 1,
        memory: int | str | None = None,
    ) -> None:
        self._n, self._count = whole_number("The batch size", n), len(items)
        self._seed = None if seed is None else whole_number("seed", seed, None)
        self._shuffle, self._epoch = bool(shuffle), whole_number("epoch", epoch, 0)
        rank, world_size = whole_number("rank", rank, 0), whole_number("world_size", world_size)
        if rank >= world_size:
            raise ValueError(f"rank={rank} must be below world_size={world_size}.")
        if shuffle and seed is None and world_size > 1:
            raise ValueError(
                "Shuffling over several ranks needs the same seed on each, or they would overlap. Pass seed=0."
            )
        # Each rank takes one stretch of the order, so that ranks seldom read the same chunk.
        share = self._count // world_size if drop_last else ceil_div(self._count, world_size)
        self._first, self._share = rank * share, share - share % self._n if drop_last else share
        self._reader = items._reader(min(self._n, max(share, 1)), parse_memory(memory))
        self._settings = {
            "count": self._count,
            "n": self._n,
            "shuffle": self._shuffle,
            "epoch": self._epoch,
            "drop_last": bool(drop_last),
            "rank": rank,
            "world_size": world_size,
            "memory": parse_memory(memory) if shuffle else None,
        }
        self._indexed = _Pass(self, self._new_seed())

    def _new_seed(self) -> int:
        return fresh_seed() if self._seed is None else self._seed

    def __len__(self) -> int:
        return ceil_div(self._share, self._n)

    def __getitem__(self, index: int) -> Batch:
        return self._indexed.start(item_number(index, len(self), "batch")).finish()

    def __iter__(self) -> "BatchIterator":
        return BatchIterator(self)

    def __repr__(self) -> str:
        return f"Batches({len(self):,} of up to {self._n}{', shuffled' * self._shuffle})"

    def _part(self, part: int, parts: int) -> Iterator[Batch]:
        """One of several equal stretches of this rank's share, for a DataLoader's workers, in handy batches."""
        start, stop = self._share * part // parts, self._share * (part + 1) // parts
        if start == stop:
            return
        seed = self._new_seed()
        first = _Pass(self, seed, start, start + 1).start(0).finish()
        yield first
        n = min(max(_HANDY_BYTES // max(_size(first.data), 1), 1), _SLAB)
        yield from _Pass(self, seed, start + 1, stop, n).batches(0)


class _Pass:
    """The batches of one order, from position `start` to `stop` of the rank's share."""

    def __init__(
        self, batches: Batches, seed: int, start: int = 0, stop: int | None = None, n: int = 0
    ) -> None:
        self._reader, self._n, self._count = batches._reader, n or batches._n, batches._count
        self._key = derive_key(seed, batches._epoch) if batches._shuffle else None
        self._start, self._stop = (
            batches._first + start,
            batches._first + (batches._share if stop is None else stop),
        )
        self._order: Order | None = None
        self._slab = 0, np.empty(0, np.int64)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_order": None}

    def start(self, number: int) -> Pending[Batch]:
        start = self._start + number * self._n
        stop = min(start + self._n, self._stop)
        if self._key is None:
            return self._reader.start(
                range(start, stop) if stop <= self._count else np.arange(start, stop) % self._count
            )
        first, slab = self._slab
        if not first <= start < stop <= first + len(slab):
            self._order = self._order or self._reader.shuffle(self._key)
            positions = np.arange(start, min(max(stop, start + _SLAB), self._stop)) % self._count
            first, slab = self._slab = start, self._order(positions)
        return self._reader.start(slab[start - first : stop - first])

    def batches(self, first: int) -> Iterator[Batch]:
        numbers = range(first, ceil_div(self._stop - self._start, self._n))
        return look_ahead(map(self.start, numbers), self._reader.ahead)


class BatchIterator:
    """One pass over the batches, which can be saved and taken up again."""

    def __init__(self, batches: Batches) -> None:
        self._batches = batches
        self._go(batches._new_seed(), 0)

    def _go(self, seed: int, position: int) -> None:
        self._seed, self._position = seed, position
        self._rest = _Pass(self._batches, seed).batches(position)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        try:
            batch = next(self._rest)
        except StopIteration:
            raise
        except BaseException:  # A failed read must not look like the end of the epoch to the next call.
            self._go(self._seed, self._position)
            raise
        self._position += 1
        return batch

    def state_dict(self) -> dict[str, Any]:
        """Where this pass stands, as a few plain values."""
        return {"format": 1, **self._batches._settings, "seed": self._seed, "position": self._position}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Carry on from `state`, without reading the batches before it."""
        batches = self._batches
        seeded = {"seed": batches._seed} if batches._shuffle and batches._seed is not None else {}
        for name, value in {"format": 1, **batches._settings, **seeded}.items():
            if state.get(name) != value:
                raise ValueError(
                    f"The state was saved with {name}={state.get(name)!r}, but these batches have {name}={value!r}. "
                    "Make them with the same source and arguments."
                )
        self._go(state["seed"], whole_number("position", state["position"], 0))


def _size(data: Any) -> int:
    if isinstance(data, dict | list):
        return sum(map(_size, data.values() if isinstance(data, dict) else data))
    return data.nbytes if isinstance(data, np.ndarray) else len(data)
