"""The planning functions against plain references, and against fairseq's counts on IWSLT14."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nlpdl import batch_by_size, batch_fixed_shapes, best_shapes, kernels, pack_sequences
from nlpdl.corpus.indexed import read_index

LENGTHS = st.lists(st.integers(0, 12), max_size=40)
SHAPES = st.lists(st.tuples(st.integers(1, 6), st.integers(1, 12)), max_size=4)


def as_lists(batches):
    return [batch.tolist() for batch in batches]


def grow(indices, fits, multiple=1):
    "Batches that take the next index while `fits` allows it."
    batches, rest = [], list(indices)
    while rest:
        size = 1
        while size < len(rest) and fits(rest[: size + 1]):
            size += 1
        size -= size % multiple if size > multiple else 0
        batches.append(rest[:size])
        rest = rest[size:]
    return batches


@given(
    LENGTHS,
    st.sampled_from([None, -1, 0, 12, 13, 30, 64]),
    st.sampled_from([None, -1, 0, 1, 3, 7]),
    st.integers(1, 5),
    st.data(),
)
def test_batch_by_size_equals_the_reference(lengths, max_tokens, max_rows, multiple, draws):
    indices = draws.draw(st.permutations(range(len(lengths))))

    def fits(batch):
        cells = len(batch) * max(lengths[index] for index in batch)
        return not (cells > (max_tokens or 0) > 0 or len(batch) > (max_rows or 0) > 0)

    expected = grow(indices, fits, multiple)
    for num_tokens in (lengths, lengths.__getitem__):
        batches = batch_by_size(indices, num_tokens, max_tokens, max_rows, multiple)
        assert as_lists(batches) == expected
        assert batches.order.tolist() == indices
        assert all(len(batch) and fits(batch) for batch in batches)
        assert batches.shapes == [(len(b), max(lengths[index] for index in b)) for b in expected]


@given(LENGTHS, SHAPES, st.data())
def test_fixed_shapes_equal_the_reference(lengths, shapes, draws):
    shapes = [*shapes, (1, 12)]
    indices = draws.draw(st.permutations(range(len(lengths))))

    def holding(batch):
        longest = max(lengths[index] for index in batch)
        return [(rows, width) for rows, width in shapes if len(batch) <= rows and longest <= width]

    batches = batch_fixed_shapes(indices, lengths, shapes)
    assert as_lists(batches) == grow(indices, holding)
    for batch, shape in zip(batches, batches.shapes, strict=True):
        assert shape in holding(batch)
        assert np.prod(shape) == min(map(np.prod, holding(batch)))


def test_compiled_kernels_equal_interpreted_ones(monkeypatch):
    rng = np.random.default_rng(0)
    lengths, indices = rng.integers(0, 50, 5000), rng.permutation(5000)

    def plans():
        by_size = batch_by_size(indices, lengths, 300, 20, 4)
        by_shape = batch_fixed_shapes(indices, lengths, [(8, 20), (3, 50), (5, 40)])
        return [(plan.offsets.tolist(), plan.shapes) for plan in (by_size, by_shape)]

    interpreted = plans()
    monkeypatch.setattr(kernels, "_COMPILE_FROM", 0)
    assert plans() == interpreted
    for index in (-1, 5000, 2**62):
        with pytest.raises(IndexError, match=f"index {index} is outside"):
            batch_by_size([0, index], lengths, 300)


def test_a_kernel_is_compiled_even_where_it_cannot_be_cached():
    import numba

    # Without a source file numba finds no place for a cache, as in a read-only installation.
    namespace = {"__name__": "uncached"}
    exec("def total(items): return items.sum()", namespace)
    with pytest.raises(RuntimeError, match="cannot cache"):
        numba.njit(namespace["total"], cache=True)
    total = kernels.compiled(namespace["total"])
    assert total(np.arange(5)) == 10 and total.signatures


def test_lengths_may_lie_at_any_offset_of_a_file():
    lengths = np.frombuffer(b"header" + np.array([3, 1, 2]).tobytes(), np.int64, offset=6)
    assert not lengths.flags.aligned
    assert as_lists(batch_by_size(range(3), lengths, 4)) == [[0], [1, 2]]


def test_a_last_batch_that_is_no_multiple_is_kept():
    batches = batch_by_size(range(19), [3] * 19, max_tokens=24, bsz_mult=8)
    assert as_lists(batches) == [list(range(8)), list(range(8, 16)), [16, 17, 18]]


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint16, np.uint8])
def test_the_type_of_the_lengths_makes_no_difference(dtype):
    lengths = [200, 250, 3, 255, 90, 17, 201]

    def plans(values):
        return (
            as_lists(batch_by_size(np.arange(7, dtype=dtype), values, 600)),
            as_lists(batch_fixed_shapes(range(7), values, [(2, 300), (4, 100)])),
            best_shapes(values, 600, 3),
            as_lists(pack_sequences(values, 300)),
        )

    assert plans(np.array(lengths, dtype)) == plans(lengths)


def test_indices_may_come_from_a_generator():
    assert as_lists(batch_by_size(reversed(range(3)), [1, 2, 3], 4)) == [[2], [1, 0]]


def test_batches_are_safe_from_later_changes_to_the_indices():
    indices = np.arange(4)
    batches = batch_by_size(indices, [1] * 4, max_sentences=2)
    indices[:] = 0
    assert as_lists(batches) == [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: batch_by_size([2, 1], [1, 5310, 1], 4096), "item 1 has 5,310 tokens"),
        (lambda: batch_by_size([7], lambda index: 9, 8), "item 7 has 9 tokens"),
        (lambda: batch_by_size([0, 1], [1, -2], 8), "item 1 has a negative length"),
        (lambda: batch_by_size([0, 2], [1, 1], 8), "index 2 is outside"),
        (lambda: batch_by_size([0], [1.5], 8), "num_tokens must be .* integers"),
        (lambda: batch_by_size([0], [1], "8"), "max_tokens must be a whole number"),
        (lambda: batch_by_size([0], [1], 8, bsz_mult=0), "bsz_mult must be at least 1"),
        (lambda: batch_fixed_shapes([1, 0], [9, 2], [(1, 8)]), "item 0 has 9 tokens"),
        (lambda: batch_fixed_shapes([0], [1], []), "one or more"),
        (lambda: batch_fixed_shapes([0], [1], (4, 8)), r"\(rows, width\) pairs"),
        (lambda: batch_fixed_shapes([0], [1], [(0, 8)]), "rows must be at least 1"),
        (lambda: best_shapes([3, 9], 8, 2), "item 1 has 9 tokens"),
        (lambda: best_shapes([3], 8, 0), "n_shapes must be at least 1"),
        (lambda: pack_sequences([3], 0), "seq_len must be at least 1"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        call()


def cells(lengths, widths):
    return np.asarray(widths)[np.searchsorted(widths, lengths)].sum()


@given(st.lists(st.integers(1, 14), min_size=1, max_size=30), st.integers(1, 5))
def test_best_shapes_beat_every_other_choice(lengths, n_shapes):
    *shorter, longest = sorted(set(lengths))
    choices = combinations(shorter, min(n_shapes - 1, len(shorter)))
    shapes = best_shapes(lengths, 40, n_shapes)
    widths = [width for _, width in shapes]
    assert len(shapes) <= n_shapes
    assert all(rows == 40 // width for rows, width in shapes)
    assert cells(lengths, widths) == min(cells(lengths, [*choice, longest]) for choice in choices)


@given(st.lists(st.integers(0, 40), max_size=40), st.integers(1, 16), st.booleans())
def test_packing_is_best_fit_and_keeps_every_token(lengths, seq_len, shuffle):
    pieces = [
        (doc, start, min(seq_len, length - start))
        for doc, length in enumerate(lengths)
        for start in range(0, length, seq_len)
    ]
    filled = []
    for length in sorted((length for *_, length in pieces), reverse=True):
        fullest = max((used for used in filled if used + length <= seq_len), default=None)
        if fullest is None:
            filled.append(length)
        else:
            filled[filled.index(fullest)] += length

    rows = pack_sequences(lengths, seq_len, rng=np.random.default_rng(0) if shuffle else None)
    assert sorted(tuple(piece) for row in rows for piece in row.tolist()) == pieces
    assert sorted(row[:, 2].sum() for row in rows) == sorted(filled)


def test_the_order_of_packed_rows_is_pinned():
    "Saved states name a place in this order, so it must not change between releases."
    rows = pack_sequences([5, 3, 11, 3, 5, 2], 8, rng=np.random.default_rng(0))
    assert [row[:, 0].tolist() for row in rows] == [[2, 5], [4, 1], [0, 3], [2]]


@pytest.fixture(scope="module")
def iwslt(data):
    "The longer side of each training pair."
    paths = (data / "fairseq" / "iwslt14.tokenized.de-en").glob("train.*.idx")
    return np.maximum(*(np.diff(read_index(path)[1]) for path in paths))


@pytest.mark.parametrize(
    ("limits", "when_sorted", "in_file_order"),
    [((4096, None, 1), 1034, 3171), ((4096, None, 8), 1068, 3420), ((1024, 64, 8), 5082, 13017)],
)
def test_fairseqs_batch_counts(iwslt, limits, when_sorted, in_file_order):
    assert len(batch_by_size(np.argsort(iwslt), iwslt, *limits)) == when_sorted
    assert len(batch_by_size(np.arange(len(iwslt)), iwslt, *limits)) == in_file_order


def test_best_shapes_on_iwslt(iwslt):
    widths = [width for _, width in best_shapes(iwslt, 4096, 8)]
    assert 1 - iwslt.sum() / cells(iwslt, widths) == pytest.approx(0.165, abs=0.0005)
