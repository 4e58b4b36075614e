"""Quantiles along a short axis, by a sorting network that runs on many cells at once."""

import numpy as np

from tilewise.kernels.jit import kernel


@kernel(inline="always")
def _exchange(low: np.ndarray, high: np.ndarray) -> None:
    for i in range(len(low)):
        a, b = low[i], high[i]
        low[i], high[i] = (a if a < b else b), (b if a < b else a)


@kernel
def _sort_columns(rows: np.ndarray) -> None:
    """Batcher's merge exchange, which suits any number of rows. It has no branch that depends on the values."""
    n, top = len(rows), 1
    while 2 * top < n:
        top *= 2
    p = top
    while p:
        q, r, d = top, 0, p
        while True:
            for i in range(n - d):
                if i & p == r:
                    _exchange(rows[i], rows[i + d])
            if q == p:
                break
            d, q, r = q - p, q // 2, p
        p //= 2


@kernel
def quantiles(
    cells: np.ndarray,
    cell_strides: tuple[int, int],
    valid: np.ndarray,
    valid_strides: tuple[int, int],
    nodata: np.ndarray,
    highest: np.ndarray,
    share: float,
    rows: np.ndarray,
    out: np.ndarray,
) -> None:
    """`out[y, x]` becomes the quantile of the valid steps, as NumPy interpolates it, or NaN if there is none.

    Args:
        cells: Flat. Step `t` of a cell is at `t * cell_strides[0] + y * cell_strides[1] + x`.
        valid: Flat in the same way.
        nodata: Empty, or one value to leave out. NaN is left out in any case.
        highest: One value, which sorts last.
        rows: To work in: a row for each step.
    """
    steps, lanes = rows.shape
    counts, last = np.empty(lanes, np.uint32), highest[0]
    marked, mark = len(nodata) > 0, nodata[0] if len(nodata) else last
    for y in range(out.shape[0]):
        for x in range(0, out.shape[1], lanes):
            width = min(lanes, out.shape[1] - x)
            counts[:] = 0
            for t in range(steps):
                own, row = cells[t * cell_strides[0] + y * cell_strides[1] + x :], rows[t]
                shown = valid[t * valid_strides[0] + y * valid_strides[1] + x :]
                for i in range(width):
                    value = own[i]
                    good = shown[i] & (value == value) & ((value != mark) | (not marked))
                    row[i] = value if good else last
                    counts[i] += good
            _sort_columns(rows)
            flat, into = rows.reshape(-1), out[y, x:]
            for i in range(width):
                place = share * (max(counts[i], 1) - 1.0)
                below = np.uint64(place)
                part = place - below
                at = below * np.uint64(lanes) + np.uint64(i)
                low, high = np.float64(flat[at]), np.float64(flat[at + np.uint64(lanes * (part > 0))])
                found = low if low == high else low * (1 - part) + high * part
                into[i] = found if counts[i] else np.nan
