"""Where FBGEMM's arguments put the tables, and how large a cache they ask for."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

import torch

from pullback.compat.fbgemm._enums import ComputeDevice, EmbeddingLocation, choose
from pullback.ops.embedding.cache import slot_bytes
from pullback.ops.embedding.rules import Extent
from pullback.runtime.checks import as_integer, as_number

Spec = tuple[int, int, EmbeddingLocation, ComputeDevice]

LOCATIONS = {own.name: own for own in EmbeddingLocation if own != EmbeddingLocation.MTIA}
MANAGED = (EmbeddingLocation.MANAGED, EmbeddingLocation.MANAGED_CACHING)
ROWS_IN_A_SET = 32


def _location(spec: Spec) -> EmbeddingLocation:
    return choose("location", spec[2], EmbeddingLocation, LOCATIONS)


def device_of(specs: Sequence[Spec], device: torch.types.Device) -> torch.device:
    kinds = {choose("compute device", spec[3], ComputeDevice, {"CUDA": "cuda", "CPU": "cpu"}) for spec in specs}
    kinds |= {"cpu" if own == EmbeddingLocation.HOST else "cuda" for own in map(_location, specs) if own not in MANAGED}
    if len(kinds) != 1:
        raise ValueError(
            "embedding_specs must all have CUDA and no HOST, or all CPU and no DEVICE, and there must be one"
        )
    (kind,) = kinds
    chosen = torch.device(kind if device is None else device)
    if chosen.type != kind:
        raise ValueError(f"device must be a {kind} device to fit embedding_specs, but got {device}")
    return chosen


def location_of(spec: Spec, enforce_hbm: bool) -> Literal["device", "host"]:
    return "host" if _location(spec) in MANAGED and not enforce_hbm else "device"


def cache_bytes_of(
    specs: Sequence[Spec],
    dtype: torch.dtype,
    states: Mapping[str, Extent],
    device: torch.device,
    load_factor: float,
    sets: int,
    reserved_memory: float,
) -> int:
    """For as many rows as FBGEMM would cache. Here each brings its optimizer's state."""
    rows = sum(spec[0] for spec in specs if _location(spec) == EmbeddingLocation.MANAGED_CACHING)
    if not rows:
        return 0
    dim = max(spec[1] for spec in specs if _location(spec) in MANAGED)
    row_bytes = [dim * dtype.itemsize, *(4 if extent == "row" else 4 * dim for extent in states.values())]
    set_bytes = ROWS_IN_A_SET * slot_bytes([row_bytes])
    if as_integer("cache_sets", sets) > 0:
        return sets * set_bytes
    if not 0 < as_number("cache_load_factor", load_factor) < math.inf:
        raise ValueError(f"cache_load_factor must be above 0, but got {load_factor}")
    wanted = math.ceil(rows * load_factor / ROWS_IN_A_SET) * set_bytes
    if device.type != "cuda":
        return wanted
    free = torch.cuda.mem_get_info(device)[0] - int(as_number("cache_reserved_memory", reserved_memory))
    if free < set_bytes:
        raise ValueError(f"cache_reserved_memory={reserved_memory} leaves none of the GPU's free memory for the cache")
    return min(wanted, free)
