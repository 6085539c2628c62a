import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from guideloom import BatchLoader, FeistelShuffler


def assert_uniform(counts):
    """Pass if chi-squared lies within five deviations of its mean, on either side: too even is wrong too."""
    counts = np.ravel(counts)
    chi_squared, freedom = ((counts - counts.mean()) ** 2).sum() / counts.mean(), len(counts) - 1
    assert abs(chi_squared - freedom) < 5 * math.sqrt(2 * freedom)


@pytest.mark.parametrize(
    ("length", "seed", "values"),
    [
        (10, 0, [1, 5, 7, 9, 8]),
        (1000, 1, [443, 796, 47, 465, 827]),
        (5000, 7, [3863, 2862, 1873, 1974, 3093]),
        (10**10, 42, [765782837, 8893999116, 4424416714, 4806688360, 2318809433]),
        (2**62, 3, [1221347686276356285, 2179222268928840678, 3254869480071731282]),
    ],
)
def test_frozen_values(length, seed, values):
    shuffler = FeistelShuffler.from_seed(length, seed)
    assert [shuffler.shuffle(index) for index in range(len(values))] == values
    assert shuffler.shuffle(np.arange(min(length, 100)))[: len(values)].tolist() == values


def test_frozen_epoch_orders():
    loader = BatchLoader(range(1000), local_batch_size=6, shuffle=True, shuffle_seed=5)
    assert loader.sample_ids(0) == [204, 970, 875, 659, 292, 524]
    loader.set_epoch(3)
    assert loader.sample_ids(100) == [782, 941, 593, 412, 234, 629]


@pytest.mark.parametrize("length", [*range(40), 4095, 4096, 4097, 65_537])
def test_it_is_a_bijection(length):
    shuffler = FeistelShuffler(length, np.random.default_rng(length))
    shuffled = shuffler.shuffle(np.arange(length))
    assert sorted(shuffled.tolist()) == shuffler.unshuffle(shuffled).tolist() == list(range(length))


@given(st.integers(1, 2**62), st.integers(0, 2**70), st.lists(st.integers(0, 2**62), min_size=1, max_size=30))
def test_ints_and_arrays_agree_and_invert_at_any_length(length, seed, picks):
    shuffler, indices = FeistelShuffler.from_seed(length, seed), [length - 1 - pick % length for pick in picks]
    shuffled = shuffler.shuffle(np.array(indices).reshape(1, -1))
    assert (shuffled.dtype, shuffled.shape) == (np.int64, (1, len(picks)))
    assert shuffled[0].tolist() == [shuffler.shuffle(np.uint64(index)) for index in indices]
    assert shuffler.unshuffle(shuffled)[0].tolist() == indices
    assert type(shuffler.unshuffle(0)) is int


@pytest.mark.parametrize("length", [1500, 4097, 10**6, 65_535**2, 65_536**2 - 1, 65_536**2, 10**12])
def test_many_indices_at_once_go_where_a_few_do(length):
    shuffler, indices = FeistelShuffler.from_seed(length, 1), np.random.default_rng(0).integers(length, size=(40, 100))
    assert shuffler.shuffle(indices).tolist() == [shuffler.shuffle(row).tolist() for row in indices]


def test_bad_arguments():
    shuffler = FeistelShuffler.from_seed(5, 0)
    for index in (5, -1, [0, 5], 2**70):
        with pytest.raises(IndexError):
            shuffler.shuffle(index)
    with pytest.raises(TypeError):
        shuffler.shuffle(1.0)
    with pytest.raises(ValueError, match="length"):
        FeistelShuffler.from_seed(2**62 + 1, 0)


@pytest.mark.parametrize("length", [3, 4, 5])
def test_every_permutation_of_a_few_items_is_equally_likely(length):
    orders = Counter(tuple(FeistelShuffler.from_seed(length, seed).shuffle(range(length))) for seed in range(2400))
    assert len(orders) == math.factorial(length)
    assert_uniform(list(orders.values()))


@pytest.mark.parametrize("length", [4097, 1_000_003, 2**40, 2**62])
def test_neighbours_land_independently(length):
    count, shuffler = min(length, 200_000), FeistelShuffler.from_seed(length, 0)
    shuffled = shuffler.shuffle(np.arange(count))
    bins = (shuffled / length * 16).astype(int)
    for lag in (1, 2, 7, 66, 1002):  # The last two are the widths of the first two grids.
        assert_uniform(np.bincount(16 * bins[:-lag] + bins[lag:], minlength=256))
        assert_uniform(np.bincount((shuffled[lag:] - shuffled[:-lag]) % length % 64))
    assert abs(np.corrcoef(np.arange(count), bins)[0, 1]) < 5 / math.sqrt(count)


def test_fixed_points_are_as_frequent_as_in_a_true_shuffle():
    fixed = [(FeistelShuffler.from_seed(5000, seed).shuffle(range(5000)) == range(5000)).sum() for seed in range(400)]
    assert 0.8 < np.mean(fixed) < 1.2 and 0.7 < np.var(fixed) < 1.3


def test_seed_and_epoch_do_not_add_up():
    first, second = (BatchLoader(range(99), local_batch_size=99, shuffle=True, shuffle_seed=seed) for seed in (0, 1))
    first.set_epoch(1)
    assert first.sample_ids(0) != second.sample_ids(0)
