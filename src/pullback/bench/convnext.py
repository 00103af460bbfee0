"""A whole ConvNeXt-T training step in transformers, before and after `swap_convolutions`, on the host's clock."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pullback.bench.case import OURS, Case, Contender
from pullback.bench.timing import Replays
from pullback.nn import swap_convolutions


@dataclass(frozen=True)
class ConvNextStep:
    """Random weights in fp32, under autocast to bf16. cuDNN searches for its best kernels."""

    name: str
    batch: int
    graphed: bool = False
    channels_last: bool = False
    size: int = 224
    depths: tuple[int, ...] = (3, 3, 9, 3)

    def prepare(self, device: torch.device) -> Case:
        from transformers import ConvNextConfig, ConvNextForImageClassification

        torch.manual_seed(0)
        # The usual scale of 1e-6 would hide a block's errors from the check.
        config = ConvNextConfig(depths=list(self.depths), num_labels=1000, layer_scale_init_value=0.5)
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        with device:
            plain: Any = ConvNextForImageClassification(config)
            images = torch.randn(self.batch, 3, self.size, self.size).contiguous(memory_format=layout)
            labels = torch.randint(1000, (self.batch,))
        swap_convolutions(swapped := copy.deepcopy(plain.to(memory_format=layout)))
        replays = Replays() if self.graphed else None

        def contender(name: str, model: Any) -> Contender:
            def run(model: Any = model) -> Any:
                with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                    return model(pixel_values=images, labels=labels).loss

            def step(model: Any = model) -> tuple[Tensor, ...]:
                with torch.backends.cudnn.flags(enabled=True, benchmark=True):
                    return torch.autograd.grad(run(model), list(model.parameters()))

            def check() -> None:
                for (parameter, _), own, truth in zip(model.named_parameters(), step(), step(plain), strict=True):
                    if not (error := float((own - truth).norm() / truth.norm())) <= 5e-2:
                        raise ArithmeticError(f"the gradient of {parameter} is wrong by {error:.2g} of its norm")

            return Contender(name, None, step if replays is None else replays.of(step), check, is_peer=name != OURS)

        return Case([contender(OURS, swapped), contender("PyTorch", plain)], counts_host_time=True, shows_memory=False)
