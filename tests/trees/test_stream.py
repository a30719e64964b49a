import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from bayescate.trees import Stream

STREAM = Stream.from_key(jax.random.key(0))
SAMPLE_SIZE = 200_000


@pytest.mark.parametrize(
    ("draw_sample", "distribution"),
    [
        (Stream.draw_uniform, stats.uniform),
        (Stream.draw_normal, stats.norm),
        (Stream.draw_gumbel, stats.gumbel_r),
    ],
)
def test_draws_match_their_distribution(draw_sample, distribution):
    assert stats.kstest(draw_sample(STREAM, (SAMPLE_SIZE,)), distribution.cdf).pvalue > 1e-4


@pytest.mark.parametrize("concentration", [1.0, 2.5, 40.0, 5e5])
def test_gamma_draws_match_their_distribution(concentration):
    draws = np.asarray(STREAM.draw_gamma(jnp.full(SAMPLE_SIZE, concentration)), float)
    assert stats.kstest(draws, stats.gamma(concentration).cdf).pvalue > 1e-4


def test_adjacent_seeds_forks_and_counters_are_independent():
    def draw_from_forks(seed):
        stream = Stream.from_key(jax.random.key(seed))
        forks = [stream.fork(0), stream.fork(1), stream.fork(0).fork(0)]
        return jnp.concatenate([fork.draw_uniform((2,)) for fork in forks])

    draws = np.asarray(jax.vmap(draw_from_forks)(jnp.arange(SAMPLE_SIZE)))
    columns = np.hstack([draws[1:], draws[:-1, :1]]).T
    for index, first in enumerate(columns):
        for second in columns[:index]:
            counts = np.histogram2d(first, second, 32, [(0, 1), (0, 1)])[0]
            assert stats.chisquare(counts.ravel()).pvalue > 1e-5
