import numpy as np

import tilewise as tw


def test_a_large_batch_is_used_again_only_when_no_view_of_it_is_left(monkeypatch):
    monkeypatch.setattr("tilewise.runtime.recycling._LEAST", 1)
    cells = np.arange(64 * 64.0).reshape(64, 64)
    w = tw.windows(cells, 8)
    kept = [batch.data[0, 1].T for batch in w.batches(1)]
    np.testing.assert_array_equal(kept, [cells[y + 1, x : x + 8] for y, x in w.origins])
    np.testing.assert_array_equal(tw.predict(lambda b: b, w, batch_size=2), cells)
