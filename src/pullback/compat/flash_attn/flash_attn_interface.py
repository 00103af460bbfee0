"""The functions again, under the module name by which much code imports them."""

from pullback.compat.flash_attn._forks import flash_attn_unpadded_func
from pullback.compat.flash_attn._functions import flash_attn_func, flash_attn_varlen_func
from pullback.compat.flash_attn._kvcache import flash_attn_with_kvcache
from pullback.compat.flash_attn._stacked import (
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_unpadded_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]
