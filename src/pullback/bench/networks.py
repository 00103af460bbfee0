"""The whole models, with random weights. Each is switched to pullback as the docs tell a user to."""

import abc
import importlib
import importlib.util
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import pullback
from pullback.bench.case import OURS
from pullback.bench.model import Copy, Network, Tensors

CLASSES = 1000


def _package(name: str) -> Any:
    if importlib.util.find_spec(name) is None:
        raise ModuleNotFoundError(f"this workload needs {name}: pip install {name}")
    return importlib.import_module(name)


def _accelerate(model: nn.Module, always: bool) -> None:
    """On a CPU, everything would stay with torch."""
    pullback.accelerate(model, always=always or torch.get_default_device().type == "cpu")


def _kept(rows: int, length: int, least: float) -> Tensor:
    """Each row keeps a random prefix, of the same length on every device."""
    generator = torch.Generator().manual_seed(0)
    counts = torch.randint(math.ceil(least * length), length + 1, (rows, 1), generator=generator, device="cpu")
    positions = torch.arange(length)
    return positions < counts.to(positions.device)


def _images(batch: int, size: int, channels_last: bool = False) -> Tensors:
    images = torch.randn(batch, 3, size, size).contiguous(memory_format=_layout(channels_last))
    return {"pixel_values": images, "labels": torch.randint(CLASSES, (batch,))}


def _layout(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format


@dataclass(frozen=True)
class _Attending(Network):
    """A model of transformers', under each `attn_implementation`."""

    config: Mapping[str, Any]
    batch: int

    peers: ClassVar[tuple[str, ...]] = ("eager", "SDPA")
    autocasts = False
    kind: ClassVar[str]
    head: ClassVar[str]
    fixed: ClassVar[Mapping[str, Any]] = {}  # the rest of the config

    def build(self, contender: str) -> nn.Module:
        transformers = _package("transformers")
        if contender == OURS:
            pullback.compat.transformers.register()
        config = transformers.AutoConfig.for_model(self.kind, **self.fixed, **self.config)
        model: nn.Module = getattr(transformers, self.head).from_config(config, attn_implementation=contender.lower())
        return model

    def forward(self, model: Any, inputs: Tensors) -> tuple[Tensor, Tensor]:
        outputs = model(**inputs)
        return outputs.loss, outputs.logits


@dataclass(frozen=True)
class _Text(_Attending):
    """Rows are padded from a random 50 to 100% of the length."""

    length: int

    def inputs(self, model: Any) -> Tensors:
        ids, kept = (
            torch.randint(model.config.vocab_size, (self.batch, self.length)),
            _kept(self.batch, self.length, 0.5),
        )
        return {"input_ids": ids, "attention_mask": kept.long(), "labels": ids.where(kept, -100)}


class Bert(_Text):
    kind, head = "bert", "AutoModelForMaskedLM"


class Llama(_Text):
    kind, head = "llama", "AutoModelForCausalLM"
    fixed: ClassVar[Mapping[str, Any]] = {"use_cache": False}


@dataclass(frozen=True)
class Generating(Llama):
    """A step is greedy decoding from prompts that are padded on the left. No token ends it early."""

    new_tokens: int
    fixed: ClassVar[Mapping[str, Any]] = {"eos_token_id": None, "pad_token_id": 0}

    def build(self, contender: str) -> nn.Module:
        return super().build(contender).eval()

    def inputs(self, model: Any) -> Tensors:
        return {name: own.flip(1) for name, own in super().inputs(model).items() if name != "labels"}

    def step(self, own: Copy) -> Sequence[Tensor]:
        return [self._generate(own)]

    def results(self, own: Copy) -> Tensors:
        # All contenders are made to take the same tokens: rounding would part their choices, and all that follows.
        def forced(row: int, ids: Tensor) -> list[int]:
            return [len(ids) - self.length + 1]

        outputs = self._generate(own, prefix_allowed_tokens_fn=forced, output_logits=True, return_dict_in_generate=True)
        return {f"the logits of token {number}": logits for number, logits in enumerate(outputs.logits)}

    def _generate(self, own: Copy, **options: Any) -> Any:
        return own.model.generate(**own.inputs, max_new_tokens=self.new_tokens, do_sample=False, **options)


@dataclass(frozen=True)
class T5(_Text):
    target_length: int
    capturable: bool = False  # `eager` gets its masks ready-made, for a graph cannot capture how it builds them

    kind, head = "t5", "AutoModelForSeq2SeqLM"
    fixed: ClassVar[Mapping[str, Any]] = {"decoder_start_token_id": 0, "use_cache": False}

    def inputs(self, model: Any) -> Tensors:
        labels = torch.randint(model.config.vocab_size, (self.batch, self.target_length))
        inputs = {**super().inputs(model), "labels": labels}
        if self.capturable:
            lowest = torch.finfo(torch.bfloat16).min
            inputs["padding"] = (1 - inputs["attention_mask"][:, None, None, :]) * lowest
            inputs["future"] = torch.full((1, 1, self.target_length, self.target_length), lowest).triu(1)
        return inputs

    def forward(self, model: Any, inputs: Tensors) -> tuple[Tensor, Tensor]:
        given = {name: inputs[name] for name in ("input_ids", "attention_mask", "labels")}
        if self.capturable and model.config._attn_implementation == "eager":
            given |= {"attention_mask": inputs["padding"], "decoder_attention_mask": inputs["future"]}
        return super().forward(model, given)


@dataclass(frozen=True)
class Swin(_Attending):
    kind, head = "swin", "AutoModelForImageClassification"
    fixed: ClassVar[Mapping[str, Any]] = {"num_labels": CLASSES}

    def inputs(self, model: Any) -> Tensors:
        return _images(self.batch, model.config.image_size)


@dataclass(frozen=True)
class _Accelerated(_Attending):
    """A model that refuses `attn_implementation="pullback"`. Ours is the last peer, after `accelerate`."""

    peers: ClassVar[tuple[str, ...]] = ("eager",)
    always: ClassVar[bool] = False

    def build(self, contender: str) -> nn.Module:
        model = super().build(self.peers[-1] if contender == OURS else contender)
        if contender == OURS:
            _accelerate(model, self.always)
        return model


@dataclass(frozen=True)
class Deberta(_Accelerated):
    length: int

    kind, head = "deberta-v2", "AutoModelForSequenceClassification"
    fixed: ClassVar[Mapping[str, Any]] = {
        **{"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"], "share_att_key": True},
        **{"norm_rel_ebd": "layer_norm", "position_biased_input": False},
    }

    def inputs(self, model: Any) -> Tensors:
        ids, labels = torch.randint(model.config.vocab_size, (self.batch, self.length)), torch.randint(2, (self.batch,))
        return {"input_ids": ids, "attention_mask": _kept(self.batch, self.length, 0.5).long(), "labels": labels}


@dataclass(frozen=True)
class Mamba2(_Accelerated, _Text):
    kind, head = "mamba2", "AutoModelForCausalLM"
    always = True  # torch's scan leaves room for only a small batch
    fixed: ClassVar[Mapping[str, Any]] = {"use_cache": False, "n_groups": 1, "chunk_size": 64}


class SwinV2(_Accelerated, Swin):
    kind, autocasts = "swinv2", True  # its table of coordinates is a float32 buffer


@dataclass(frozen=True)
class WavLM(_Accelerated):
    samples: int

    kind, head = "wavlm", "AutoModelForAudioClassification"
    fixed: ClassVar[Mapping[str, Any]] = {
        "layerdrop": 0.0,
        "mask_time_prob": 0.0,
    }  # so that every step is the same work

    def inputs(self, model: Any) -> Tensors:
        audio, kept = torch.randn(self.batch, self.samples), _kept(self.batch, self.samples, 0.5)
        return {"input_values": audio, "attention_mask": kept.long(), "labels": torch.randint(2, (self.batch,))}


class SamEncoder(_Accelerated):
    peers = ("eager", "SDPA")
    kind, head = "sam_vision_model", "AutoModel"
    fixed: ClassVar[Mapping[str, Any]] = {
        "initializer_range": 0.02
    }  # the default of 1e-10 would leave nothing to check

    def inputs(self, model: Any) -> Tensors:
        return {"pixel_values": _images(self.batch, model.config.image_size)["pixel_values"]}

    def forward(self, model: Any, inputs: Tensors) -> tuple[Tensor, Tensor]:
        features = model(**inputs).last_hidden_state
        return features.float().sin().mean(), features  # their mean square is constant, after a layer norm


@dataclass(frozen=True)
class _Convolving(Network):
    """An image classifier, after and before `accelerate`."""

    config: Mapping[str, Any]
    batch: int
    size: int = 224
    channels_last: bool = True
    always: bool = False

    peers = ("PyTorch",)
    autocasts = True

    def build(self, contender: str) -> nn.Module:
        model: nn.Module = self._stock().to(memory_format=_layout(self.channels_last))
        if contender == OURS:
            _accelerate(model, self.always)
        return model

    def inputs(self, model: Any) -> Tensors:
        return _images(self.batch, self.size, self.channels_last)

    def forward(self, model: Any, inputs: Tensors) -> tuple[Tensor, Tensor]:
        outputs = model(inputs["pixel_values"])
        logits = outputs if isinstance(outputs, Tensor) else outputs.logits
        return F.cross_entropy(logits, inputs["labels"]), logits

    @abc.abstractmethod
    def _stock(self) -> Any: ...


class Timm(_Convolving):
    def _stock(self) -> Any:
        return _package("timm").create_model(num_classes=CLASSES, **self.config)


class ConvNext(_Convolving):
    def _stock(self) -> Any:
        transformers = _package("transformers")
        return transformers.ConvNextForImageClassification(
            transformers.ConvNextConfig(num_labels=CLASSES, **self.config)
        )


class RepLKNet(_Convolving):
    """Its blocks and filter sizes, with the small filter merged into the large one, and a patch for a stem."""

    def _stock(self) -> Any:
        layers: list[nn.Module] = []
        before = 3
        for stage, (depth, taps) in enumerate(zip(self.config["depths"], (31, 29, 27, 13), strict=True)):
            width, stride = self.config["width"] << stage, 2 if stage else 4
            layers.append(nn.Conv2d(before, before := width, stride, stride))
            for _ in range(depth):
                large = nn.Conv2d(width, width, taps, padding=taps // 2, groups=width)
                layers.append(
                    _Residual(
                        nn.BatchNorm2d(width),
                        nn.Conv2d(width, width, 1),
                        nn.ReLU(),
                        large,
                        nn.ReLU(),
                        nn.Conv2d(width, width, 1),
                    )
                )
                layers.append(
                    _Residual(
                        nn.BatchNorm2d(width), nn.Conv2d(width, 4 * width, 1), nn.GELU(), nn.Conv2d(4 * width, width, 1)
                    )
                )
        return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(before, CLASSES))


class _Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Any:
        return input + super().forward(input)


@dataclass(frozen=True)
class Triangles(Network):
    """Gated triangle attention on one protein's pairs. Each row's mask adds -1e9 past a random 90 to 100% prefix."""

    layers: int
    width: int
    heads: int
    length: int

    peers = ("eager", "SDPA")
    autocasts = True

    def build(self, contender: str) -> nn.Module:
        attend = {OURS: _attend, "eager": _attend_eagerly, "SDPA": _attend_by_sdpa}[contender]
        return nn.ModuleList(_Triangle(self.width, self.heads, attend) for _ in range(self.layers))

    def inputs(self, model: Any) -> Tensors:
        mask = torch.where(_kept(self.length, self.length, 0.9), 0.0, -1e9)[:, None, None, :]
        return {"pair": torch.randn(self.length, self.length, self.width), "mask": mask}

    def forward(self, model: Any, inputs: Tensors) -> tuple[Tensor, Tensor]:
        pair = inputs["pair"]
        for layer in model:
            pair = layer(pair, inputs["mask"])
        return pair.square().mean(), pair


class _Triangle(nn.Module):
    def __init__(self, width: int, heads: int, attend: Callable[..., Tensor]) -> None:
        super().__init__()
        self.heads, self.attend = heads, attend
        self.norm = nn.LayerNorm(width)
        self.to_qkv, self.to_bias = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, heads, bias=False)
        self.to_gate, self.to_out = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, pair: Tensor, mask: Tensor) -> Tensor:
        x = self.norm(pair)
        q, k, v = (own.transpose(1, 2) for own in self.to_qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2))
        out = self.attend(q, k, v, self.to_bias(x).permute(2, 0, 1).unsqueeze(0), mask)
        update: Tensor = self.to_out(out.transpose(1, 2).flatten(-2) * self.to_gate(x).sigmoid())
        return pair + update


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
    return pullback.attention(q, k, v, bias=(bias, mask))


def _attend_eagerly(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
    scores = (q / math.sqrt(q.shape[-1])) @ k.mT + _merged(bias, mask)
    return scores.softmax(-1, dtype=v.dtype) @ v


def _attend_by_sdpa(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, _merged(bias, mask))


def _merged(bias: Tensor, mask: Tensor) -> Tensor:
    """In the narrow dtype, and with keys innermost, without which SDPA would not use a fused kernel."""
    return bias.contiguous() + mask.to(bias.dtype)
