"""500 seeded cases of each family against float64: 50 kinds, each of which compiles once for its 10 cases.

`STRESS_CASES=3,4` runs only those cases of each kind.
"""

import contextlib
import os

import pytest
import torch
from stress import attention_cases, conv_cases, embedding_cases, sparse_cases
from stress.draws import Draws

FAMILIES = {"attention": attention_cases, "sparse": sparse_cases, "embedding": embedding_cases, "conv": conv_cases}
KINDS = 50
CASES = [int(case) for case in os.environ.get("STRESS_CASES", "0,1,2,3,4,5,6,7,8,9").split(",")]


def check(family, draws):
    try:
        FAMILIES[family].check(draws)
    except Exception:
        print(f"{family}, kind {draws.kind}, STRESS_CASES={draws.case}: {draws.drawn}")
        raise


@pytest.mark.stress
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kind", range(KINDS), ids="{:02}".format)
def test_sweep(device, family, kind, request, without_cudnn):
    forms = FAMILIES[family].FORMS
    if device.type == "cuda" and forms[kind % len(forms)] == "sm90":
        with contextlib.suppress(pytest.skip.Exception):  # other GPUs run the triton backend
            request.getfixturevalue("prefer_sm90")
    if kind % 7 == 6:
        request.getfixturevalue("deterministic")
    for case in CASES:
        check(family, Draws(device, kind, case))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_small_case_of_each_form(family):
    for kind in range(len(FAMILIES[family].FORMS)):
        check(family, Draws(torch.device("cpu"), kind, 0))
