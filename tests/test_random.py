"""The random words behind dropout look independent. Each bound is over five standard deviations wide."""

import pytest
import torch

from pullback.runtime.random import draw_seed, random_words

SIZE = 1024
# Among the ten million shifts tried, fair coins pass this in 999 runs of 1,000.
LARGEST_BY_CHANCE = 6.5


def signs(seed, stream=0, rate=0.5, start=0):
    """Keep-or-drop decisions, with mean 0 and variance 1 if they are fair."""
    positions = start + torch.arange(SIZE)
    dropped = random_words(seed, torch.tensor(stream), positions[:, None], positions) < rate * 2**32
    return (dropped.double() - rate) / (rate * (1 - rate)) ** 0.5


def largest_correlation(a, b):
    """Over every shift of rows and columns, in standard deviations."""
    correlations = torch.fft.irfft2(torch.fft.rfft2(a) * torch.fft.rfft2(b).conj()).flatten() / SIZE
    return correlations[int(a is b) :].abs().max()


@pytest.mark.parametrize("start", [0, 1_000_000])
@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_no_pattern_within_a_stream(rate, start):
    for _ in range(5):
        x = signs(draw_seed("cpu"), rate=rate, start=start)
        assert (x.sum() / SIZE).abs() < 5
        assert max(x.sum(0).abs().max(), x.sum(1).abs().max()) / SIZE**0.5 < 5.5
        assert largest_correlation(x, x) < LARGEST_BY_CHANCE
        squares = x[::2, ::2] * x[1::2, ::2] * x[::2, 1::2] * x[1::2, 1::2]
        assert (squares.sum() / (SIZE / 2)).abs() < 5


def test_streams_and_seeds_are_unrelated():
    seed = draw_seed("cpu")
    neighbours = [signs(seed, 1), signs(seed, 2), *(signs(seed + step) for step in 1 - torch.eye(2, dtype=torch.int64))]
    for other in neighbours:
        assert largest_correlation(signs(seed), other) < LARGEST_BY_CHANCE
