"""Bounds errors: where kernels report bad ids and offsets, and how a report becomes an exception."""

import warnings

import numpy as np
import torch
from torch import Tensor

from pullback.ops.embedding.call import Schema
from pullback.runtime.uploads import is_capturing, keep_forever, refuse_first_use_in_capture


class BoundsErrors:
    """Kernels write reports straight into pinned host memory, so reading them needs no synchronisation.

    There is a word for each feature, which holds a bad id (0 is never one), and a last word, which holds one more than
    the index of a bad bag. A report is a single store, so racing writers need no atomics.
    """

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._buffers: dict[torch.device, tuple[Tensor, Tensor]] = {}
        self._reports: dict[torch.device, np.ndarray] = {}

    def buffers(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The reports, and each table's count of ids that were not reported."""
        if device not in self._buffers:
            refuse_first_use_in_capture(device)
            words, on_gpu = len(self._schema.features) + 1, device.type == "cuda"
            with torch.inference_mode(False):
                reports = torch.zeros(words, dtype=torch.int64, device="cpu", pin_memory=on_gpu)
                counts = torch.zeros(len(self._schema.names), dtype=torch.int64, device=device)
            if on_gpu:
                keep_forever(reports)  # a kernel may outlive the tables
            self._buffers[device], self._reports[device] = (reports, counts), reports.numpy()
        return self._buffers[device]

    def counts(self) -> list[int]:
        counted = [counts.cpu() for _, counts in self._buffers.values()]
        return sum(counted, torch.zeros(len(self._schema.names), dtype=torch.int64, device="cpu")).tolist()

    def raise_reported(self, wait: bool = False) -> None:
        """Raise for whatever kernels have reported so far, once."""
        for device, reports in self._reports.items():
            if not (wait or np.count_nonzero(reports)) or is_capturing(device):
                continue
            if device.type == "cuda" and (wait or reports[-1] or not self._schema.bad_ids.reads_first_row):
                torch.cuda.synchronize(device)  # or the rest of the same batch would be reported again
            *ids, bag = reports.tolist()
            reports[:] = 0
            if bag:
                raise bad_offsets(bag - 1, " That was in an earlier lookup, whose gradient updates no row.")
            for feature in np.flatnonzero(ids):
                raise_or_warn(self._schema, int(feature), ids[feature], is_late=True)


def bad_bags(offsets: Tensor, id_count: int) -> Tensor:
    return (offsets[:-1] < 0) | (offsets[:-1] > offsets[1:]) | (offsets[1:] > id_count)


def bad_offsets(bag: int, remark: str = "") -> ValueError:
    return ValueError(
        f"offsets must not fall, and must lie between 0 and len(ids), but offsets[{bag}] and offsets[{bag + 1}] "
        f"do not. With lengths: bag {bag} has a negative length, or ends past the ids."
        + " An EmbeddingBag's first offset must be 0." * (bag == 0)
        + remark
    )


def describe_bad_id(schema: Schema, feature: int, bad_id: int) -> str:
    table = schema.features[feature]
    return (
        f"ids for table {schema.names[table]!r} must be 0 to {schema.rows[table] - 1}, "
        f"but feature {feature} has id {bad_id}."
    )


def raise_or_warn(schema: Schema, feature: int, bad_id: int, is_late: bool = False) -> None:
    message = describe_bad_id(schema, feature, bad_id)
    if schema.bad_ids.reads_first_row:
        warnings.warn(f"{message} Row 0 was used for it.", RuntimeWarning, stacklevel=2)
    else:
        raise IndexError(message + " That was in an earlier lookup, whose gradient updates no row." * is_late)
