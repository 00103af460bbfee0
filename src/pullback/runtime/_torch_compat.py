"""What differs between the releases of torch that pullback supports."""

import torch
import torch.distributed as dist
from torch import Tensor

if hasattr(torch.compiler, "_is_exporting_flag"):

    def is_exporting() -> bool:
        """torch 2.11's own says so under torch.compile too."""
        return bool(getattr(torch.compiler, "_is_exporting_flag"))  # noqa: B009

else:
    is_exporting = torch.compiler.is_exporting


def all_gather_single(gathered: Tensor, own: Tensor, group: "dist.ProcessGroup") -> None:
    """torch 2.11 has only the older name, which later releases deprecate."""
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    gather(gathered, own, group)
