"""A `SparsityConfig` from DeepSpeed's configuration file."""

import inspect
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pullback.compat.deepspeed._configs import (
    BigBirdSparsityConfig,
    BSLongformerSparsityConfig,
    DenseSparsityConfig,
    FixedSparsityConfig,
    SparsityConfig,
    VariableSparsityConfig,
)

SECTION = "sparse_attention"
MODES: dict[str, type[SparsityConfig]] = {
    "dense": DenseSparsityConfig,
    "fixed": FixedSparsityConfig,
    "variable": VariableSparsityConfig,
    "bigbird": BigBirdSparsityConfig,
    "bslongformer": BSLongformerSparsityConfig,
}
KEYS_OF_MODE = {mode: inspect.signature(kind).parameters.keys() - {"num_heads"} for mode, kind in MODES.items()}
KEYS = {"mode"}.union(*KEYS_OF_MODE.values())
# Where the file's default is not the class's.
FILE_DEFAULTS = {"num_random_blocks": 0}


def sparsity_config_from_json(config: str | os.PathLike[str] | Mapping[str, Any], num_heads: int) -> SparsityConfig:
    """The pattern in the `sparse_attention` section of a DeepSpeed configuration.

    Args:
        config: The JSON file's path, its contents, or the section alone. Keys of other modes are ignored.
        num_heads: The model's, which the file does not hold.
    """
    section = _section_of(config)
    if unknown := [key for key in section if key not in KEYS]:
        where = f"config has no {SECTION} section, and is not one: it" if section is config else SECTION
        raise ValueError(f"{where} has the unknown keys {unknown}. The known ones are {', '.join(sorted(KEYS))}")
    mode = section.get("mode", "fixed")
    if not isinstance(mode, str) or mode not in MODES:
        raise NotImplementedError(f"{SECTION}'s mode must be one of {', '.join(MODES)}, but got {mode!r}")
    settings = {**FILE_DEFAULTS, **section}
    return MODES[mode](num_heads, **{key: settings[key] for key in settings.keys() & KEYS_OF_MODE[mode]})


def _section_of(config: object) -> Mapping[str, Any]:
    if isinstance(config, (str, os.PathLike)):
        try:
            contents = json.loads(Path(config).read_bytes())
        except ValueError as error:
            raise ValueError(f"{config} is not valid JSON: {error}") from None
        if not isinstance(contents, dict) or SECTION not in contents:
            raise ValueError(f"{config} has no {SECTION} section")
        config = contents
    if not isinstance(config, Mapping):
        raise TypeError(f"config must be a path or a dict, but got {type(config).__name__}")
    section = config.get(SECTION, config)
    if not isinstance(section, Mapping):
        raise TypeError(f"{SECTION} must be a dict, but got {section!r}")
    return section
