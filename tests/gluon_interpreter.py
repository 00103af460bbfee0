"""Run the sm90 kernel in Triton's interpreter, which has no Gluon of its own.

Register layouts are ignored. Shared memory is NumPy's, and starts as NaN. Each warp group is a thread, and they take
turns at every barrier, so a slot that is released too early is overwritten at once. A WGMMA reads its operands only
when it is waited for. A deadlock raises. Fences and hazards in the compiled code are beyond this: see `hazards.py`.
"""

import collections
import functools
import importlib
import inspect
import pkgutil
import threading
from types import SimpleNamespace
from unittest import mock

import numpy as np
import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonJITFunction
from triton.experimental.gluon.language.nvidia import hopper
from triton.runtime import interpreter

from pullback.ops.attention import sm90

TYPES = {"float16": tl.float16, "float32": tl.float32, "int32": tl.int32, "int64": tl.int64}


def plain(value):
    if isinstance(value, (list, tuple, tl.tuple)):
        return [plain(own) for own in value]
    if isinstance(value, tl.constexpr):
        return plain(value.value)
    return value.handle.data.item() if isinstance(value, tl.tensor) else value


def as_tensor(array):
    dtype = TYPES[array.dtype.name]
    return tl.tensor(interpreter.TensorHandle(array.copy(), dtype), tl.block_type(dtype, list(array.shape)))


class Shared:
    def __init__(self, array, layout):
        self.array, self.layout, self.shape, self.dtype = array, layout, list(array.shape), TYPES[array.dtype.name]

    @staticmethod
    def allocate(dtype, shape, layout):
        filling = np.nan if dtype.is_floating() else -77
        return Shared(np.full(plain(shape), filling, interpreter._get_np_dtype(dtype)), layout)

    def index(self, place):
        assert 0 <= plain(place) < len(self.array)
        return Shared(self.array[plain(place)], self.layout)

    def permute(self, order):
        return Shared(self.array.transpose(order), self.layout)

    def reinterpret(self, dtype, shape, layout):
        assert dtype == self.dtype and self.array.flags.c_contiguous
        return Shared(self.array.reshape(plain(shape)), layout)

    def load(self, layout):
        return as_tensor(self.array)

    def store(self, tile):
        assert (tile.dtype, plain(tile.shape)) == (self.dtype, self.shape)
        self.array[...] = tile.handle.data


class Descriptor:
    def __init__(self, given):
        self.base, self.shape, self.strides = given.base.detach(), given.shape, given.strides
        self.dtype, self.layout, shape = TYPES[self.base.numpy().dtype.name], given.layout, list(given.block_shape)
        self.block_type = SimpleNamespace(shape=shape, nbytes=int(np.prod(shape)) * self.base.itemsize)

    def parts(self, corner, box):
        """What lies inside the tensor: there, and in the box."""
        assert box.shape == self.block_type.shape and min(plain(corner)) >= 0
        sizes = np.clip(np.subtract(self.shape, plain(corner)), 0, box.shape).tolist()
        offset = sum(at * step for at, step in zip(plain(corner), self.strides, strict=True)) % 2**64
        inside = self.base.as_strided(sizes, self.strides, self.base.storage_offset() + offset).numpy()
        return inside, box.array[tuple(map(slice, sizes))]


class WarpGroups:
    """One program's. Only one of them runs at a time."""

    def __init__(self, partitions):
        self.turns = collections.deque(threading.Semaphore(0) for _ in partitions)
        self.mbarriers, self.named = {}, collections.defaultdict(lambda: SimpleNamespace(arrived=0, phase=0))
        self.wgmmas, self.errors, self.stalls = collections.defaultdict(collections.deque), [], 0
        self.threads = [
            threading.Thread(target=self._run, args=(turn, *own))
            for turn, own in zip(self.turns, partitions, strict=True)
        ]

    def run(self):
        for thread in self.threads:
            thread.start()
        self.turns[0].release()
        for thread in self.threads:
            thread.join()
        if self.errors:
            raise self.errors[0]
        assert not any(own.arrived for own in self.named.values()), "a named barrier is left half met"
        assert not any(self.wgmmas.values()), "a WGMMA is never waited for"

    def _run(self, turn, function, arguments):
        turn.acquire()
        try:
            with np.errstate(all="ignore"):
                function(*arguments)
        except Exception as error:
            self.errors.append(error)
        self.turns.popleft()
        self.stalls = 0
        if self.turns:
            self.turns[0].release()

    def give_way(self, until=lambda: True):
        self.stalls = 0
        while True:
            own = self.turns[0]
            self.turns.rotate(-1)
            self.turns[0].release()
            own.acquire()
            if until():
                return
            self.stalls += 1
            assert self.stalls <= 2 * len(self.turns), "every warp group waits for another"


now = SimpleNamespace(groups=None, counts={})


def _warp_specialize(partitions, warps, registers):
    now.groups = WarpGroups(partitions)
    now.groups.run()


# mbarriers


def _state(barrier):
    return now.counts[barrier.array.ctypes.data]


def _init(barrier, count):
    now.counts[barrier.array.ctypes.data] = SimpleNamespace(count=plain(count), arrived=0, bytes=0, phase=0)


def _advance(barrier, arrivals, nbytes):
    state = _state(barrier)
    state.arrived, state.bytes = state.arrived + arrivals, state.bytes + nbytes
    assert state.arrived <= state.count and state.bytes >= 0
    if state.arrived == state.count and not state.bytes:
        state.arrived, state.phase = 0, 1 - state.phase
        now.groups.give_way()


def _wait(barrier, phase):
    now.groups.give_way(lambda: _state(barrier).phase != plain(phase))


def _named_barrier(code, constraints, arguments, *_, **__):
    number, threads = plain(arguments)
    state = now.groups.named[number]
    phase, state.arrived = state.phase, state.arrived + 128
    if state.arrived == threads:
        state.arrived, state.phase = 0, phase + 1
    kind = {"bar.sync": lambda: state.phase > phase, "bar.arrive": lambda: True}
    now.groups.give_way(kind[plain(code).split()[0]])


# TMA and WGMMA


def _async_load(source, corner, barrier, box):
    inside, target = source.parts(corner, box)
    box.array[...] = 0
    target[...] = inside
    _advance(barrier, 0, -source.block_type.nbytes)


def _async_store(target, corner, box):
    inside, source = target.parts(corner, box)
    inside[...] = source


def _wgmma(a, b, total, use_acc=True, is_async=False):
    def product():
        left, right = (own.array if isinstance(own, Shared) else own.handle.data for own in (a, b))
        assert left.dtype == right.dtype and is_async
        return as_tensor(left.astype(np.float32) @ right.astype(np.float32) + (total.handle.data if use_acc else 0))

    now.groups.wgmmas[threading.get_ident()].append(started := SimpleNamespace(product=product, result=None))
    return started


def _wgmma_wait(outstanding, values):
    running = now.groups.wgmmas[threading.get_ident()]
    while len(running) > plain(outstanding):
        started = running.popleft()
        started.result = started.product()
    results = tuple(own.result if isinstance(own, SimpleNamespace) else own for own in values)
    assert all(own is not None for own in results), "a WGMMA's result is taken while it may still run"
    return results[0] if len(results) == 1 else results


class Language:
    """Gluon's, as Triton's."""

    allocate_shared_memory = staticmethod(Shared.allocate)
    warp_specialize = staticmethod(_warp_specialize)
    inline_asm_elementwise = staticmethod(_named_barrier)

    def __getattr__(self, name):
        return getattr(tl if hasattr(tl, name) else gl, name)

    def arange(self, start, end, layout):
        return tl.arange(start, end)

    def full(self, shape, value, dtype, layout):
        return tl.full(shape, value, dtype)

    def convert_layout(self, tile, layout, assert_trivial=False):
        return tile


STAND_INS = {
    "gl": Language(),
    "async_load": _async_load,
    "async_store": _async_store,
    "reinterpret": Shared.reinterpret,
    "fence_async_shared": lambda: None,
    "warpgroup_mma": _wgmma,
    "warpgroup_mma_wait": _wgmma_wait,
    "tma": SimpleNamespace(tensor_descriptor=Descriptor, store_wait=lambda pending: None),
    "mbarrier": SimpleNamespace(
        MBarrierLayout=hopper.mbarrier.MBarrierLayout,
        init=_init,
        wait=_wait,
        arrive=lambda barrier: _advance(barrier, 1, 0),
        expect=lambda barrier, nbytes: _advance(barrier, 1, plain(nbytes)),
    ),
}


def _program(body: tl.constexpr):
    body()


class Function:
    """A kernel, or a function that one calls."""

    asm = {"ptx": ""}  # noqa: RUF012

    def __init__(self, fn):
        self.fn, self.__name__, self.interpreted = fn, fn.__name__, interpreter.InterpretedFunction(fn)

    def __call__(self, *arguments, **keywords):
        return self.interpreted.rewrite()(*arguments, **keywords)

    def run(self, *arguments, grid, warmup, **options):
        def converted(parameter, value):
            if parameter.annotation is tl.constexpr:
                return value
            return Descriptor(value) if hasattr(value, "block_shape") else interpreter._implicit_cvt(value)

        if warmup:
            return self
        parameters = inspect.signature(self.fn).parameters.values()
        with mock.patch.object(tl.block_type, "layout", None, create=True):
            interpreter.InterpretedFunction(_program)[grid](lambda: self(*map(converted, parameters, arguments)))


@functools.cache
def bind():
    """For good, as the other kernels are bound to the interpreter."""
    names = (own.name for own in pkgutil.iter_modules(sm90.__path__, f"{sm90.__name__}."))
    scopes, function = [vars(importlib.import_module(name)) for name in names], functools.cache(Function)
    for scope in scopes:
        scope |= {name: function(own.fn) for name, own in scope.items() if isinstance(own, GluonJITFunction)}
        scope |= {name: own for name, own in STAND_INS.items() if name in scope}
