"""Tell a loop in which no `step()` ever gets a gradient that its tables do not train."""

import os
import warnings
import weakref

import torch

from pullback.optim._kept import Kept
from pullback.runtime._torch_compat import backward_number

ROUNDS_TO_WARN, ROUNDS_TO_RAISE = 2, 10  # in which the gradient was dropped, or only other optimizers stepped
BACKWARDS_TO_WARN = 33  # as fewer may be micro-batches
MEMORY_SHARE = 0.125

ADVICE = (
    "pullback's optimizer has been given gradients, but no step() has applied one, so the tables have not trained. "
    "Call optimizer.step() after the backward and before zero_grad(), or pass in_backward=True to update them in the "
    "backward. If step() is meant to come later, pass in_backward=False"
)


class Reminder:
    """Until the first update. One that `is_patient` minds only steps that come after their gradient was dropped."""

    def __init__(self, is_patient: bool) -> None:
        self._is_patient, self._has_missed = is_patient, False
        self._rounds = self._backwards = 0
        self._last_backward: int | None = None
        self._last_kept: weakref.ref[Kept] | None = None
        self._warn: weakref.finalize[..., Reminder] | None = None  # once, and at the latest when the program ends

    def notice_empty_step(self) -> None:
        self._has_missed = self._last_kept is not None

    def notice(self, kept: Kept) -> None:
        if self._last_backward == (number := backward_number()) and number >= 0:
            return
        last, has_missed = self._last_kept, self._has_missed
        self._last_backward, self._last_kept, self._has_missed = number, weakref.ref(kept), False
        if self._is_patient and not has_missed:
            return
        self._warn = self._warn or weakref.finalize(self, _warn)
        self._rounds += last is not None and (last() is not kept or kept.is_passed_over)
        self._backwards += 1
        is_heavy = self._backwards > 1 and kept.nbytes > MEMORY_SHARE * _memory(kept.owner.settings.on_device.device)
        if self._rounds >= ROUNDS_TO_RAISE or is_heavy or kept.is_captured:
            self.cancel()
            raise RuntimeError(ADVICE)
        if self._rounds >= ROUNDS_TO_WARN or self._backwards >= BACKWARDS_TO_WARN:
            self.warn()

    def warn(self) -> None:
        if self._warn is not None:
            self._warn()

    def cancel(self) -> None:
        if self._warn is not None:
            self._warn.detach()


def _warn() -> None:
    warnings.warn(ADVICE, RuntimeWarning, stacklevel=1)  # it may come at exit, with no caller to point to


def _memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**34
