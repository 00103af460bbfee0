"""Read a state dict that FBGEMM saved. It keeps all tables end to end, in one flat tensor for each kind of memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pullback.compat.fbgemm._enums import EmbeddingLocation
from pullback.runtime.state_dict_checks import misfit

MEMORIES = {
    EmbeddingLocation.DEVICE: "dev",
    EmbeddingLocation.MANAGED: "uvm",
    EmbeddingLocation.MANAGED_CACHING: "uvm",
    EmbeddingLocation.HOST: "host",
}
STATES = ("momentum1", "momentum2")
COUNTER_STATES = ("prev_iter", "row_counter")


def is_fbgemms(saved: Mapping[str, Any]) -> bool:
    return "weights_offsets" in saved


def check_tables(saved: Mapping[str, Any], shapes: Sequence[torch.Size], features: Sequence[int]) -> None:
    """Its sizes are listed by feature."""
    for key, axis in (("rows_per_table", 0), ("feature_dims", 1)):
        expected = [shapes[table][axis] for table in features]
        if (found := _entry(saved, key).tolist()) != expected:
            raise misfit(f"FBGEMM's {key} must be {expected}, but is {found}")
    for name in COUNTER_STATES:
        if any(key in saved and saved[key].any() for key in (f"{name}_{memory}" for memory in MEMORIES.values())):
            raise misfit(f"it holds FBGEMM's {name}, and counter-based decay is not supported")


def split(saved: Mapping[str, Any], name: str, shapes: Sequence[torch.Size], features: Sequence[int]) -> list[Tensor]:
    """Each table's part of the weights, or of one optimizer state."""
    offsets, places = (_entry(saved, f"{name}_{key}").tolist() for key in ("offsets", "placements"))
    if not len(offsets) == len(places) == len(features) or any(place not in MEMORIES for place in places):
        raise misfit(f"FBGEMM's {name}_offsets and {name}_placements must place {len(features)} features")
    starts = [(MEMORIES[place], offset) for place, offset in zip(places, offsets, strict=True)]
    ends, expected = dict.fromkeys(MEMORIES.values(), 0), []
    for table, shape in enumerate(shapes):
        memory, _ = starts[features.index(table)]
        expected.append((memory, ends[memory]))
        ends[memory] += shape.numel()
    flats = {memory: _entry(saved, f"{name}_{memory}").flatten() for memory in ends}
    if starts != [expected[table] for table in features] or any(len(flats[key]) != end for key, end in ends.items()):
        raise misfit(f"FBGEMM's {name} is laid out for other tables, another feature_table_map or another optimizer")
    parts = zip(expected, shapes, strict=True)
    return [flats[memory][start : start + shape.numel()].view(shape) for (memory, start), shape in parts]


def check_flushed(saved: Mapping[str, Any], weights: Sequence[Tensor], features: Sequence[int]) -> None:
    """FBGEMM saves its cache beside the tables, whose rows are stale unless `flush` came first."""
    places, first_key = _entry(saved, "weights_placements").tolist(), 0
    for number, table in enumerate(weights):
        if places[features.index(number)] != EmbeddingLocation.MANAGED_CACHING:
            continue
        rows = _entry(saved, "lxu_cache_state").flatten() - first_key  # the cached tables' rows are numbered end to end
        is_own, first_key = (rows >= 0) & (rows < len(table)), first_key + len(table)
        cached = _entry(saved, "lxu_cache_weights")[is_own, : table.shape[1]].cpu()
        home, precision = table[rows[is_own].to(table.device)].cpu(), torch.finfo(table.dtype)
        rounding = 0 if cached.dtype == table.dtype else precision.eps
        if not torch.allclose(home.float(), cached.float(), rounding, rounding * precision.tiny, equal_nan=True):
            raise misfit(
                f"FBGEMM's cache holds updates that table {number} lacks. Load it into FBGEMM, call flush(), and save"
            )


def _entry(saved: Mapping[str, Any], key: str) -> Tensor:
    if not isinstance(found := saved.get(key), Tensor):
        raise misfit(f"it looks like FBGEMM's, but lacks the tensor {key}")
    return found
