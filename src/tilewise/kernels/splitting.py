"""Hashing ids, and dealing their groups to parts."""

import numpy as np

from tilewise.kernels.jit import kernel

# A bucket is all the keys that share their leading bits.
BUCKET_BITS = 13
_SHIFT = np.uint64(64 - BUCKET_BITS)
_ODD = np.uint64(0x9E3779B97F4A7C15)


@kernel(inline="always")
def _absorb(state: np.uint64, char: int) -> np.uint64:
    state = (state ^ np.uint64(char)) * _ODD
    return (state << np.uint64(29)) | (state >> np.uint64(35))


@kernel
def hash_padded(chars: np.ndarray, out: np.ndarray) -> None:
    """Hash each row of code points. Zeros are padding."""
    for i in range(chars.shape[0]):
        state = _ODD
        for j in range(chars.shape[1]):
            if chars[i, j]:
                state = _absorb(state, chars[i, j])
        out[i] = state


@kernel
def hash_joined(chars: np.ndarray, out: np.ndarray) -> bool:
    """Hash the runs between zeros, as `hash_padded` would. False if there are more runs than `out` holds."""
    state, i = _ODD, 0
    for char in chars:
        if char:
            state = _absorb(state, char)
        elif i + 1 == len(out):
            return False
        else:
            out[i] = state
            state, i = _ODD, i + 1
    out[i] = state
    return True


@kernel
def scramble(ids: np.ndarray, key: np.uint64, out: np.ndarray) -> None:
    """Map uint64 to uint64, one to one and differently for each key (SplitMix64)."""
    for i in range(len(ids)):
        x = ids[i] * _ODD + key
        x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        out[i] = x ^ (x >> np.uint64(31))


@kernel
def weigh_buckets(keys: np.ndarray, sizes: np.ndarray | None, out: np.ndarray) -> None:
    for i in range(len(keys)):
        out[keys[i] >> _SHIFT] += 1 if sizes is None else sizes[i]


@kernel
def look_up(keys: np.ndarray, by_bucket: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(keys)):
        out[i] = by_bucket[keys[i] >> _SHIFT]


@kernel
def list_members(parts: np.ndarray, n_parts: int, out: np.ndarray) -> np.ndarray:
    """Fill `out` with the entries of part 0, then of part 1, and so on. Returns where each part ends."""
    at = np.zeros(n_parts + 1, np.uint64)
    for part in parts:
        at[np.uint32(part + 1)] += 1
    at = np.cumsum(at)
    for i in range(len(parts)):
        part = np.uint32(parts[i])
        out[at[part]] = i
        at[part] += 1
    return at[:-1].astype(np.int64)


@kernel(inline="always")
def _roomiest(size: int, room: np.ndarray, spare: np.ndarray) -> int:
    """The part furthest below its target among those whose cap allows `size` more rows, or -1."""
    best = -1
    for part in range(len(room)):
        if size <= spare[part] and (best < 0 or room[part] > room[best]):
            best = part
    return best


@kernel
def deal(
    order: np.ndarray,
    sizes: np.ndarray,
    room: np.ndarray,
    spare: np.ndarray,
    overfill: bool,
    parts: np.ndarray,
) -> None:
    """Keep each group in the part that `parts` proposes if it fits there, else move it to the roomiest.

    `room` is each part's rows below its target and `spare` those below its cap. A part passes its target
    only when no part has room, so none ends a whole group away from it. A group that has no place gets -1.
    """
    for group in order:
        size, part = sizes[group], parts[group]
        if size > room[part]:
            part = _roomiest(size, room, spare)
            if part < 0 or (size > room[part] and not overfill):
                parts[group] = -1
                continue
        parts[group] = part
        room[part] -= size
        spare[part] -= size


@kernel
def deal_by_class(
    order: np.ndarray,
    sizes: np.ndarray,
    room: np.ndarray,
    spare: np.ndarray,
    starts: np.ndarray,
    classes: np.ndarray,
    counts: np.ndarray,
    totals: np.ndarray,
    parts: np.ndarray,
) -> None:
    """Like `deal`, but among the parts with room, choose the one that keeps the classes in proportion.

    Group g has `counts[i]` rows of `classes[i]` for i in `starts[g]:starts[g + 1]`. The cost of a part is
    the growth of its squared share of each class, over its target: Sainte-Laguë's rule for seats, for
    several classes at once. All rows count as one more class, so that the rounding errors of many small
    classes do not all fall the same way.
    """
    targets = room.copy()
    held = np.zeros((len(totals), len(targets)))
    for group in order:
        size, best, least = sizes[group], -1, np.inf
        typical_total = 0.0
        for i in range(starts[group], starts[group + 1]):
            typical_total += counts[i] * totals[classes[i]] / max(size, 1)
        for part in range(len(targets)):
            if size <= room[part] and targets[part] > 0:
                cost = size * (2 * (targets[part] - room[part]) + size) / max(typical_total, 1.0) ** 2 / 4
                for i in range(starts[group], starts[group + 1]):
                    cost += counts[i] * (2 * held[classes[i], part] + counts[i]) / totals[classes[i]] ** 2
                if cost / targets[part] < least:
                    best, least = part, cost / targets[part]
        if best < 0:
            best = _roomiest(size, room, spare)
        parts[group] = best
        if best < 0:
            continue
        room[best] -= size
        spare[best] -= size
        for i in range(starts[group], starts[group + 1]):
            held[classes[i], best] += counts[i]
