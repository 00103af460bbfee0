"""Most tests call once, and so would never run a plan. Under these modes a call's result comes from its new plan."""

import re

import torch

from pullback.runtime import plan
from pullback.runtime.device import has_triton, interpreting
from pullback.runtime.recorder import Recorder

MODES = ("first-call", "replay", "symbols")
EXPECTED_REFUSALS = ("runs in PyTorch", "reads a tensor's __int__", "reads a tensor's __float__")


def enter(mode, monkeypatch):
    plan.forget_plans()
    give_up, record = Recorder.give_up, plan._record

    def give_up_if_expected(recorder, reason):
        assert reason in EXPECTED_REFUSALS or not recorder.has_plan, f"no plan for a call that {reason}"
        give_up(recorder, reason)

    def record_and_replay(function, args, kwargs, key, held):
        if re.search(
            "embedding|causal_conv1d_update", f"{function} {function.__module__}"
        ):  # an update must not be made twice
            return record(function, args, kwargs, key, held)
        devices = [torch.cuda.current_device()] if torch.cuda.is_available() else []
        unhooked = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x)
        with torch.random.fork_rng(devices), unhooked, monkeypatch.context() as patch:
            if mode == "symbols":
                patch.setattr(plan, "_varying_places", lambda similar, values: set(range(len(values))))
            if interpreting() and has_triton():
                patch.setattr("triton.runtime.interpreter.InterpretedFunction.run", lambda *_, **__: None)
            record(function, args, kwargs, key, held)
        if plan._plans[key].is_hopeless:
            return function(*args, **kwargs)
        result = plan._plans[key][0](held, list(key[1]))
        assert result is not plan.UNFIT
        return result

    monkeypatch.setattr(Recorder, "give_up", give_up_if_expected)
    if mode != "first-call":
        monkeypatch.setattr(plan, "_record", record_and_replay)
