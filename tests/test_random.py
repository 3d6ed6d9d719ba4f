import numpy as np
import pytest
from helpers import array, tensor
from scipy import stats

from keras_reg.maths import random

N = 100_000


def key(seed, step=1):
    return tensor(np.array([seed, step], "int32"))


def test_bits_equal_the_same_hash_in_unsigned_numpy():
    x = (np.arange(1000, dtype="uint32") ^ np.uint32(123456789)) * np.uint32(0x9E3779B9)
    x = ((x ^ x >> 16) + np.uint32((123456789 + 7 * 0xC2B2AE35) % 2**32)) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    np.testing.assert_array_equal(array(random.bits(key(123456789, 7), (1000,))), x.view("int32"))


def test_uniform_never_reaches_either_end():
    ends = array(random.to_uniform(tensor(np.array([-(2**31), 2**31 - 1], "int32"))))
    assert 0 < ends[0] < 1e-6 and 1 - 1e-6 < ends[1] < 1
    assert np.isfinite(array(random.to_normal(tensor(ends)))).all()
    for count in (1, 3, 64, 1000, 2**20 + 1):
        assert array(random.to_integer(tensor(ends), count)).tolist() == [0, count - 1]


def test_draws_are_uniform_and_unrelated_across_positions_steps_and_seeds():
    keys = [key(0, 1), key(0, 2), key(1, 1), key(1, 0), key(2**31 - 1, 2**31 - 1)]
    draws = [array(random.uniform(k, (N,))) for k in keys]
    assert all(stats.kstest(u, "uniform").pvalue > 1e-4 for u in draws)
    correlations = np.corrcoef([*draws, *(np.roll(draws[0], lag) for lag in (1, 2, 64))])
    assert np.abs(correlations - np.eye(8)).max() < 4.5 / np.sqrt(N)


@pytest.mark.parametrize("alpha", [0.01, 0.2, 1.0, 8.0])
def test_beta_follows_its_distribution(alpha):
    draws = array(random.to_beta(random.uniform(key(3), (random.BETA_ROWS, N)), alpha))
    assert np.isfinite(draws).all()
    for point in (1e-4, 0.05, 0.3, 0.5, 0.7, 0.95):
        assert abs((draws < point).mean() - stats.beta.cdf(point, alpha, alpha)) < 2.25 / np.sqrt(N)
