"""A whole T5-base step in transformers, on the host's clock: launched from Python, or replayed as a CUDA graph."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import pullback
from pullback.bench.case import OURS, Case, Contender, check_close
from pullback.bench.timing import Replays


@dataclass(frozen=True)
class T5Step:
    """bf16, dropout 0.1, random weights. Half the rows are padded from `padded_from`."""

    name: str
    graphed: bool = False
    batch: int = 16
    source_length: int = 1024
    padded_from: int = 900
    target_length: int = 256
    layers: int = 12

    def prepare(self, device: torch.device) -> Case:
        from transformers import T5Config, T5ForConditionalGeneration

        pullback.compat.transformers.register()
        torch.manual_seed(0)
        config = T5Config(
            d_model=768, d_ff=3072, num_heads=12, num_layers=self.layers, decoder_start_token_id=0, use_cache=False
        )
        with device:
            model: Any = T5ForConditionalGeneration(config)
            source = torch.randint(config.vocab_size, (self.batch, self.source_length))
            labels = torch.randint(config.vocab_size, (self.batch, self.target_length))
        model.bfloat16()
        kept = torch.ones_like(source)
        kept[::2, self.padded_from :] = 0

        # transformers builds these with a copy from the host, which a graph cannot capture.
        lowest = torch.finfo(torch.bfloat16).min
        future = torch.full((1, 1, self.target_length, self.target_length), lowest, dtype=torch.bfloat16, device=device)
        eager_masks = {
            "attention_mask": (1 - kept[:, None, None, :]).bfloat16() * lowest,
            "decoder_attention_mask": future.triu(1),
        }
        replays = Replays() if self.graphed else None

        def contender(name: str, implementation: str) -> Contender:
            def run(implementation: str = implementation, samples: int = self.batch) -> Any:
                # Each stack holds a copy of the config.
                model.encoder.config._attn_implementation = model.decoder.config._attn_implementation = implementation
                masks = {"attention_mask": kept[:samples]}
                if self.graphed and implementation == "eager":
                    masks = {name: mask[:samples] for name, mask in eager_masks.items()}
                return model(input_ids=source[:samples], labels=labels[:samples], **masks)

            def step() -> tuple[Tensor, ...]:
                return torch.autograd.grad(run().loss, list(model.parameters()))

            timed_run, timed_step = (run, step) if replays is None else (replays.of(run), replays.of(step))

            def check() -> None:
                model.eval()
                try:
                    with torch.no_grad():
                        check_close(["logits"], [run(samples=2).logits], [run("eager", samples=2).logits], 5e-2)
                finally:
                    model.train()
                if name == OURS:
                    timed_step()  # compiles now, while the other workloads do

            return Contender(name, timed_run, timed_step, check, is_peer=name != OURS)

        contenders = [contender(OURS, "pullback"), contender("eager", "eager"), contender("SDPA", "sdpa")]
        return Case(contenders, counts_host_time=True, shows_memory=not self.graphed)
