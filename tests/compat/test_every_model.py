"""Every model type of transformers gives `eager`'s outputs, switched in either way, and sees no later token."""

import collections
import functools
import inspect
import re
import warnings
from unittest import mock

import pytest
import torch

import pullback
from pullback.compat import _transformers_layer

transformers = pytest.importorskip("transformers")
pullback.compat.transformers.register()

from shrunk_models import CLASS_NAMES, KEPT, LENGTH, NotBuilt, Refused, outputs, stock, twins  # noqa: E402

TOLERANCE = 2e-4


def distance(a, b):
    """As a share of the largest value."""
    a, b = a.nan_to_num(posinf=0, neginf=0), b.nan_to_num(posinf=0, neginf=0)
    return ((a - b).abs().max() / b.abs().max().clamp(min=1e-30)).item() if a.numel() else 0


def before(end, results):
    """The outputs that have a row for each token, up to `end`."""
    return {name: x[:, :end] for name, x in results.items() if x.ndim > 2 and x.shape[1] == LENGTH}


def assert_equal_outputs(case, ours, eager):
    assert ours.keys() == eager.keys()
    for name in eager:
        assert not ours[name].isnan().any(), f"{case}: {name} has a NaN"
        assert (error := distance(ours[name], eager[name])) < TOLERANCE, f"{case}: {name} differs by {error:.1e}"


def runs(model, batch):
    try:
        outputs(model, batch)
    except Exception:
        return False
    return True


def check(model_type):
    """Returns how far the check reached."""
    ours, eager, batch = twins(model_type)
    attend = mock.Mock(wraps=transformers.AttentionInterface()["pullback"])
    try:
        with mock.patch.dict(transformers.AttentionInterface._global_mapping, pullback=attend):
            first = outputs(ours, batch), outputs(eager, batch)
    except (NotImplementedError, ValueError) as error:
        if not re.search('attn_implementation="pullback"|head size must be 1 to 512', str(error)):
            raise
        raise Refused from error
    texts, arguments = (
        [name for name in batch if name.endswith("input_ids")],
        inspect.signature(ours.forward).parameters,
    )
    masks = [mask for name in texts if (mask := name.replace("input_ids", "attention_mask")) in arguments]
    if masks and any(distance(first[0][name], x) >= TOLERANCE for name, x in first[1].items()):
        # Under eager, Moshi in transformers 5.17 is causal only if it is given a mask.
        eager = functools.partial(eager, **dict.fromkeys(masks, torch.ones(2, LENGTH).long()))
        first = first[0], outputs(eager, batch)
    assert_equal_outputs("unpadded", *first)
    if not attend.called:
        return "no call"
    if not texts:
        return "equal"

    padded = batch | dict.fromkeys(masks, (torch.arange(LENGTH) < torch.tensor([[LENGTH], [KEPT]])).long())
    if not runs(eager, padded):
        raise NotBuilt("eager takes no padding")
    assert_equal_outputs(
        "padded", *(own | before(KEPT, own) for own in (outputs(ours, padded), outputs(eager, padded)))
    )

    # With each row one document, the bounds change nothing, unless they reach a layer that they do not describe.
    bounds = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, LENGTH, 2 * LENGTH], dtype=torch.int32))
    with_bounds = batch | bounds | {"max_length_q": LENGTH, "max_length_k": LENGTH}
    if runs(eager, with_bounds):
        try:
            assert_equal_outputs("with bounds", outputs(ours, with_bounds), outputs(eager, with_bounds))
        except NotImplementedError as error:
            assert "takes padding-free batches only" in str(error) and "decoder_input_ids" in batch
        except ValueError as error:  # the model adds tokens
            assert "cu_seq_lens_q must end at" in str(error)

    # transformers parts documents by their positions only if there is no cache.
    positions = torch.cat([torch.arange(own) for own in (KEPT - 1, 1, LENGTH - KEPT)]).expand(2, -1)
    packed = batch | {"position_ids": positions}
    if batch.keys() == {"input_ids"} and runs(eager, packed | {"use_cache": False}) and runs(eager, packed):
        uncached, cached = (outputs(eager, packed | {"use_cache": own}) for own in (False, True))
        parted = (
            before(None, uncached) if any(distance(cached[name], x) > TOLERANCE for name, x in uncached.items()) else {}
        )
        found = outputs(ours, packed | {"use_cache": True})
        assert_equal_outputs("packed", {name: found[name] for name in parted}, parted)

    changed = batch | {texts[-1]: batch[texts[-1]] + (torch.arange(LENGTH) == LENGTH - 1)}
    second, is_causal = (outputs(ours, changed), outputs(eager, changed)), False
    for name in before(-1, first[1]):
        moved = [distance(a[name][:, :-1], b[name][:, :-1]) for a, b in zip(first, second, strict=True)]
        # Experts multiply other groups of tokens, so last bits can move in a causal model too.
        if moved[1] < 1e-5 < distance(first[1][name], second[1][name]):
            assert moved[0] < 1e-5, f"{name} depends on a later token, by {moved[0]:.1e}"
            is_causal = True
    return "equal and causal" if is_causal else "equal"


@pytest.mark.parametrize(
    "model_type", ["pegasus_x", "umt5", "doge", "gemma4_text", "llama4_text", "whisper", "llava", "clip"]
)
def test_a_model_of_each_kind(model_type):
    assert check(model_type) == ("equal" if model_type == "clip" else "equal and causal")


def check_accelerated(model_type):
    """Once with every call handed back to torch, as on a CPU, and once with none."""
    model, batch = stock(model_type)
    padded = batch | {"attention_mask": (torch.arange(LENGTH) < torch.tensor([[LENGTH], [KEPT]])).long()}
    batches = [(batch, LENGTH)] + [(padded, KEPT)] * ("input_ids" in batch and runs(model, padded))
    expected = [outputs(model, own) for own, _ in batches]
    for always in (False, True):
        report = pullback.accelerate(model, always=always)
        for (own, end), theirs in zip(batches, expected, strict=True):
            assert_equal_outputs(f"{always=}", *(x | before(end, x) for x in (outputs(model, own), theirs)))
    verdict = "attention moved" if any("attention" in what for what in report.moved.values()) else "none moved"
    report.undo()
    return verdict


@pytest.mark.sweep
@pytest.mark.parametrize("part", range(4))
def test_every_model_type(part, monkeypatch):
    monkeypatch.setattr(_transformers_layer, "LEAST_RELATIVE_LENGTH", 2)
    verdicts, accelerated = collections.defaultdict(list), collections.defaultdict(list)
    for model_type in sorted(CLASS_NAMES)[part::4]:
        for found, judge in (verdicts, check), (accelerated, check_accelerated):
            torch.manual_seed(0)
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    found[judge(model_type)].append(model_type)
            except Refused:
                found["refused"].append(model_type)
            except NotBuilt:
                found["not built"].append(model_type)
                break
            except Exception as error:
                verdicts["wrong"].append(f"{model_type}, in {judge.__name__}: {error!r}")
    counts = {verdict: len(types) for verdict, types in (accelerated | verdicts).items()}
    warnings.warn(
        f"Model types: {counts}. Not built, and so unchecked: {' '.join(verdicts['not built'])}", stacklevel=1
    )
    assert not verdicts["wrong"], "\n".join(verdicts["wrong"])
    assert not verdicts["no call"], "these were accepted, but no layer called us"
    assert len(accelerated["attention moved"]) > 4 * len(accelerated["none moved"])
    assert len(verdicts["equal"]) + len(verdicts["equal and causal"]) > 2 * len(verdicts["not built"])
