"""Memory budgets: who gets how much, and the refusal of one that is too small."""

from dataclasses import dataclass
from typing import Any

import humanfriendly

DEFAULT_MEMORY = 2**30
LEAST_SHARD = 2**16


class DefaultBatchSize(int):
    """A batch size that the user did not give, and which may therefore shrink to fit the budget."""


BATCH_SIZE: int = DefaultBatchSize(32)


@dataclass(frozen=True)
class _Share:
    """`above / below` of a budget, but at least `least` and at most `most` bytes."""

    above: int
    below: int
    least: int = -(2**63)
    most: int = 2**63

    def __get__(self, budget: int | None, _: object) -> int:
        if budget is None:  # It is asked of the class, as `help` does.
            return 0
        return min(max(budget * self.above // self.below, self.least), self.most)


class Budget(int):
    """A number of bytes, with a name for each share of them that some part of tilewise may take.

    Seeded shuffles depend on the shares marked "order". Changing one changes the order that saved states go on in.
    """

    # Of the room for reading.
    #: Reads that are under way for later batches (order).
    ahead = _Share(1, 16, most=2**25)
    #: Chunks that a shuffle mixes. The rest is for the next ones, which arrive before these are used up (order).
    mixing = _Share(2, 3)
    #: One strip of a scene, so that a shuffle mixes four or more (order).
    strip = _Share(1, 4)
    #: The blocks under one batch. The next batch is read meanwhile.
    under_batch = _Share(1, 2)
    #: Blocks that are being decoded at once. A read holds several times its result.
    being_decoded = _Share(1, 8)
    #: The largest block of a view's own source that is worth keeping.
    shared_block = _Share(1, 2)
    #: A variable this small stays cached whatever else is read, so the xbatcher drop-in reads it in large blocks.
    small_variable = _Share(1, 8)
    #: All of a table's narrow columns, which are kept whole so that a row costs only a chunk of the wide ones.
    narrow_columns = _Share(1, 2)

    # Of a job's budget, for a copy in scratch.
    #: One read of the source. More than a few MB gains nothing.
    copy_read = _Share(1, 32, most=2**22)
    #: What a task copies. The rest is for its writes, and for what the allocator keeps.
    copy_task = _Share(1, 2)
    #: The blocks that a view being copied keeps of its own sources.
    copy_view_cache = _Share(1, 4)
    #: A block of the copy is this large, and may be as large as the next if the source's own block is (order).
    copy_block = _Share(1, 128, 2**16, 2**21)
    largest_copy_block = _Share(1, 48, most=2**21)
    #: The allocator still holds some of what copying used, and a block of a copy is cheap to read again (order).
    cache_of_copy = _Share(3, 5)

    # For gathering scattered windows into scratch (order).
    #: What gathering works with, however large the windows' index is. The next three are shares of that.
    least_for_gathering = _Share(1, 4)
    gather_group = _Share(1, 6)
    gather_cache = _Share(1, 2)
    gather_batch = _Share(1, 64, most=2**21)
    #: One block of every group, since reading in the caller's order goes through all groups at once.
    gathered_blocks = _Share(1, 16)
    #: The rest is for the windows' origins and their places in the order.
    cache_of_gathered = _Share(1, 6)
    cache_of_gathered_shuffled = _Share(2, 5)

    # For running a model.
    #: What a tuned model may work in, and the batches, outputs and canvas that go with its windows.
    model = _Share(5, 8)
    beside_model = _Share(1, 4)
    #: The cells of a window that a model is measured on, which take up to a thousand bytes each.
    probed_cells = _Share(1, 2000, 2**12, 2**19)
    #: The first batch, whose outputs may be many times as large. With more, the model is first given one window.
    first_batch = _Share(1, 32)
    #: The cache while the first batch is read.
    first_cache = _Share(1, 2)
    #: A guess at the cache, before the size of the model's outputs is known.
    likely_cache = _Share(1, 4)
    least_likely_cache = _Share(1, 8)
    #: The batches in and out of the model, once the default batch size has had to shrink.
    batches = _Share(1, 2)
    #: Where batches take most of the default budget, this much is added, or narrow tasks would run most windows twice.
    beside_batches = _Share(3, 4)
    #: Of a task's spare room: a lazy mask's blocks, the index of gathered windows or their blocks, and
    #: the least cache that wider tasks leave.
    mask_cache = _Share(1, 4)
    gathered = _Share(1, 2)
    least_cache = _Share(1, 3)
    #: The cells of the windows whose instances are stored together. Each takes about 8 bytes.
    pack_cells = _Share(1, 64, most=2**23)
    #: One of many scenes whose result is smaller is held in memory, and written once.
    held_file = _Share(1, 8)
    #: A scene that needs more would be cut into narrow tasks, so fewer scenes run at a time.
    roomy_scene = _Share(4, 5)

    # For the other jobs.
    #: The objects that cross from one task to another, on the driver.
    bordering = _Share(1, 4)
    #: Measures of objects that wait on the driver to be merged.
    unmerged = _Share(1, 8)
    #: For polygons: the tasks that find runs; the runs of pieces that have not ended, at some 64 bytes each while they
    # are sorted; and the vertices of the geometries that are made at once, at some 128 bytes each until they
    # are written.
    scanned = _Share(1, 3)
    open_runs = _Share(1, 3 * 64)
    vertices = _Share(1, 3 * 128)
    #: Zonal statistics: the values, of 20 bytes and as much for sorting, that wait for their shape's last tile.
    waiting_values = _Share(1, 2 * 60)
    #: A table that is returned as well as written. A larger one is left in its file.
    returned_table = _Share(1, 4)
    #: Of the default budget, since a view knows no other: a block of `tw.apply`, and the steps of a composite that
    #: are sorted together. More steps than that wait in a temporary file.
    applied_block = _Share(1, 32)
    sorted_steps = _Share(1, 8)
    #: The blocks that a view keeps of its own sources. Downsampling reads little else, and gives them more.
    view_cache = _Share(1, 16)
    downsample_view_cache = _Share(1, 3)
    #: One read of `stats`, which holds several arrays of that size.
    stats_read = _Share(1, 64, most=2**22)
    #: A shard of a table whose samples need a cache, and that cache's share of what one task leaves.
    shard_beside_cache = _Share(1, 128, LEAST_SHARD)
    samples_cache = _Share(1, 2)

    @property
    def decoding(self) -> int:
        """What the reads `ahead` hold while they are decoded."""
        return 3 * self.ahead

    @property
    def shard(self) -> int:
        """The default size of a shard. A power of two near a 32nd leaves room for several tasks and their writes."""
        return min(max(2 ** (self // 48).bit_length(), LEAST_SHARD), 2**24)

    def each(self, tasks: int) -> "Budget":
        return Budget(self // tasks)

    def spare(self, needed: int) -> "Budget":
        """What a task that needs so many bytes can spend on caches and wider buffers. It may be negative."""
        return Budget((self - with_slack(needed)) * 2 // 3)


def with_slack(needed: int, spent: int = 0) -> int:
    """The resident bytes of a task that needs some, and has `spent` some of its spare room.

    The allocator keeps freed memory, in an arena for each thread. The buffers that a task needs have one size each,
    and are mostly used again. Cached blocks and wider buffers come and go, and leave more behind.
    """
    return needed * 5 // 4 + 1 + spent * 3 // 2


def parse_memory(memory: Any) -> int | None:
    """Bytes from a number or from text such as "2GB" (10⁹) or "2GiB" (2³⁰). None stays None."""
    if memory is None:
        return None
    try:
        size = humanfriendly.parse_size(memory) if isinstance(memory, str) else int(memory)
    except (humanfriendly.InvalidSize, TypeError, ValueError, OverflowError):
        size = 0
    if size < 1 or isinstance(memory, bool):
        raise ValueError(f'memory={memory!r} is not a size. Give bytes, or text such as "512MB" or "2GiB".')
    return size


def format_size(size: float) -> str:
    return str(humanfriendly.format_size(int(size)))


def in_whole_megabytes(size: int) -> int:
    return -(-size // 10**6) * 10**6


class BudgetTooSmall(ValueError):
    """The job cannot run within the `memory` that the user gave."""

    least: int
    other_fix: str

    @classmethod
    def of(cls, memory: int, least: int, other_fix: str = "") -> "BudgetTooSmall":
        refusal = cls(
            f"memory={memory} ({format_size(memory)}) is too small for this job. The least that works is {least} "
            f'bytes: pass memory="{in_whole_megabytes(least) // 10**6}MB" or more{other_fix}.'
        )
        refusal.least, refusal.other_fix = least, other_fix
        return refusal


def settle_budget(memory: int | None, least: int, other_fix: str = "") -> Budget:
    """What a job may use, given what the user asked for and the least that works."""
    if memory is not None and memory < least:
        raise BudgetTooSmall.of(memory, least, other_fix)
    return Budget(memory or max(DEFAULT_MEMORY, least))
