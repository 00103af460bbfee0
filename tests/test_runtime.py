"""What the families share: remembered results, and launch scripts."""

import numpy as np
import pytest
import torch

from pullback.runtime.memo import remembered
from pullback.runtime.script import scripted


def test_remembered_results_tell_equal_numbers_apart():
    calls = []
    kinds = remembered(lambda values: calls.append(values) or [type(value) for value in values])
    given = [1], [1.0], [True], [1], torch.Size([1]), torch.Size([1])
    assert [kinds(own) for own in given] == [[int], [float], [bool], [int], [int], [int]]
    assert len(calls) == 5


def test_remembered_results_tell_equal_bytes_apart():
    kind = remembered(lambda values: type(values[0]))
    assert [kind([own]) for own in (np.int64(0), np.float64(0), np.zeros(2, np.int32))] == [
        np.int64,
        np.float64,
        np.ndarray,
    ]


@pytest.mark.parametrize(
    ("misuse", "error", "message"), [(torch.t, ValueError, "no views"), (lambda x: [x], TypeError, "in a list")]
)
def test_a_step_refuses_tensors_that_it_could_not_replace(misuse, error, message):
    with pytest.raises(error, match=message):
        scripted(lambda script, x: script.call(print, misuse(x)))(torch.zeros(2, 2))
