"""A whole model as a workload: one copy for each contender, all with the same weights, checked against float32."""

import abc
import dataclasses
import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from pullback.bench.case import CUDNN_SEARCHES, OURS, Case, Contender, float_dtype
from pullback.bench.timing import Replays

Tensors = Mapping[str, Tensor]
# Rounding grows with a model's depth, so a result may be off by a multiple of what the first peer's is, and by a share
# of its own norm. Some gradients are rounding alone, as a key bias's is, so a share of the median norm is added too.
PEER_ERRORS = 3
OWN_SHARE = {torch.bfloat16: 5e-2, torch.float32: 1e-3}
MEDIAN_SHARE = 0.2  # of OWN_SHARE


class Network(abc.ABC):
    """How to build a model and feed it. Weights and inputs are made in float32, on the default device."""

    peers: ClassVar[tuple[str, ...]]  # the first is the plainest
    autocasts: ClassVar[bool]  # otherwise its weights and inputs are rounded

    @abc.abstractmethod
    def build(self, contender: str) -> nn.Module: ...

    @abc.abstractmethod
    def inputs(self, model: Any) -> Tensors: ...

    @abc.abstractmethod
    def forward(self, model: Any, inputs: Tensors) -> tuple[Tensor, Tensor]:
        """The loss, and the output that it comes from."""

    def step(self, own: "Copy") -> Sequence[Tensor]:
        with own.autocast():
            loss = self.forward(own.model, own.inputs)[0]
        return torch.autograd.grad(loss, own.parameters)

    def results(self, own: "Copy") -> Tensors:
        """What is checked."""
        with own.autocast():
            loss, output = self.forward(own.model, own.inputs)
        names = [f"the gradient of {name}" for name, _ in own.model.named_parameters()]
        gradients = torch.autograd.grad(loss, own.parameters)
        return {"the output": output.detach(), **dict(zip(names, gradients, strict=True))}


class Copy(NamedTuple):
    model: Any
    parameters: Sequence[Tensor]
    inputs: Tensors
    autocast: Callable[[], torch.autocast]


@dataclass(frozen=True)
class Model:
    name: str
    network: Network
    graphed: bool = False  # a step replays a CUDA graph

    @property
    def profiled(self) -> bool:
        return not self.graphed

    def prepare(self, device: torch.device) -> Case:
        network, dtype = self.network, float_dtype(device)
        copies = self._copies(device, dtype)
        plain, replays = copies[network.peers[0]], Replays() if self.graphed else None

        @functools.cache
        def expected() -> tuple[Tensors, dict[str, float]]:
            with device:
                model = network.build(network.peers[0])
            model.load_state_dict(plain.model.state_dict())
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                truth = self._results(_copy(model, _in_dtype(plain.inputs, torch.float32), device, autocasts=False))
            return truth, _allowances(self._results(plain), truth, OWN_SHARE[dtype])

        def contender(name: str) -> Contender:
            def check() -> None:
                truth, allowances = expected()
                _check(self._results(copies[name]), truth, allowances)

            step = functools.partial(network.step, copies[name])
            own = Contender(name, None, step, check, is_peer=name != OURS, settings=CUDNN_SEARCHES)
            if replays is None:
                return own
            return dataclasses.replace(
                own, step=lambda: replays.replay(step), before_step=lambda: replays.capture(step)
            )

        def compile() -> None:
            # cuDNN keeps its first choice for a layer and these flags, and must search later, on a quiet GPU.
            with torch.backends.cudnn.flags(enabled=True, deterministic=True):
                self._results(copies[OURS])
                network.step(copies[OURS])

        contenders = [contender(name) for name in copies]
        return Case(contenders, shows_memory=not self.graphed, compile=compile, after_checks=expected.cache_clear)

    def _copies(self, device: torch.device, dtype: torch.dtype) -> dict[str, Copy]:
        """They share one set of weights, so that each one's peak memory is what it would be alone."""
        torch.manual_seed(0)
        with device:
            models = {name: self.network.build(name) for name in (OURS, *self.network.peers)}
            inputs = self.network.inputs(models[OURS])
        if not self.network.autocasts:
            inputs = _in_dtype(inputs, dtype)
            for parameter in models[OURS].parameters():  # buffers, such as rotary frequencies, stay in float32
                parameter.data = parameter.data.to(dtype)
        for name in self.network.peers:
            models[name].load_state_dict(models[OURS].state_dict(keep_vars=True), assign=True)
        autocasts = self.network.autocasts and dtype != torch.float32
        return {name: _copy(model, inputs, device, autocasts) for name, model in models.items()}

    def _results(self, own: Copy) -> Tensors:
        """With no dropout, which each contender draws in its own way."""
        was_training = own.model.training
        own.model.eval()
        try:
            return self.network.results(own)
        finally:
            own.model.train(was_training)


def _copy(model: nn.Module, inputs: Tensors, device: torch.device, autocasts: bool) -> Copy:
    autocast = functools.partial(torch.autocast, device.type, torch.bfloat16, enabled=autocasts)
    return Copy(model, list(model.parameters()), inputs, autocast)


def _in_dtype(tensors: Tensors, dtype: torch.dtype) -> Tensors:
    return {name: own.to(dtype) if own.is_floating_point() else own for name, own in tensors.items()}


def _norm(tensor: Tensor) -> float:
    """In float64, for the squares of a deep random model's gradients can be too small for float32."""
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float64))


def _allowances(peers: Tensors, truth: Tensors, share: float) -> dict[str, float]:
    norms = {name: _norm(own) for name, own in truth.items()}
    least = MEDIAN_SHARE * statistics.median(norms.values())
    return {name: PEER_ERRORS * _norm(peers[name] - truth[name]) + share * (norms[name] + least) for name in truth}


def _check(results: Tensors, truth: Tensors, allowances: Mapping[str, float]) -> None:
    """NaN fails."""
    for name, allowed in allowances.items():
        if not (error := _norm(results[name] - truth[name])) <= allowed:
            raise ArithmeticError(f"{name} is wrong by a norm of {error:.2g}, where rounding explains {allowed:.2g}")
