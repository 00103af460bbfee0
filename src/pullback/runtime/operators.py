"""Operators whose gradients are other operators."""

from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("pullback", "FRAGMENT")

Function = Callable[..., Any]


def define_operator(
    name: str, schema: str, compute: Function, fake: Function, remember: Function, backward: Function
) -> None:
    _library.define(name + schema)
    _library.impl(name, compute, "CompositeExplicitAutograd")
    torch.library.register_fake(f"pullback::{name}", fake, lib=_library)
    torch.library.register_autograd(f"pullback::{name}", backward, setup_context=remember, lib=_library)
