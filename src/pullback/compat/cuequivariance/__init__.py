"""cuEquivariance's triangle attention, and a way into each model that calls it. It needs no cuEquivariance."""

from pullback.compat.cuequivariance._attention import triangle_attention
from pullback.compat.cuequivariance._models import patch_boltz, patch_openfold3, patch_protenix

__all__ = ["patch_boltz", "patch_openfold3", "patch_protenix", "triangle_attention"]
