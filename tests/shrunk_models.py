"""Any of transformers' model types, shrunk, on our attention and on `eager`, with inputs that it takes."""

import copy
import functools
import inspect
import itertools
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

LENGTH, KEPT, VOCABULARY, MOST_PARAMETERS = 12, 9, 96, 20_000_000
TEXTS = "qformer_input_ids", "input_ids", "decoder_input_ids"
CLASS_NAMES = (
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    | modeling_auto.MODEL_MAPPING_NAMES
    | modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    | modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
)
for _name, _mapping in vars(modeling_auto).items():
    if _name.endswith("_MAPPING_NAMES") and _name.startswith("MODEL_"):
        CLASS_NAMES = _mapping | CLASS_NAMES

# The most that a setting may be, by its name.
SHALLOW = {
    r"(\w+_)?(num_hidden_layers|num_layers|n_layers?)|(num_)?(en|de)coder_layers|depth": 4,
    r"\w*(intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size|d_ff|mlp_dim|dff)": 32,
    r"\w*vocab_size\w*|\w+_hash_group_vocab": VOCABULARY,
    r"(\w+_)?(num|n)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts|attn_layer_period": 2,
    r"n_groups?|topk_group|first_k_dense_replace|attn_layer_offset": 1,
    r"num_kv_shared_layers": 2,
    r"sliding_window(_size)?|attention_chunk_size": 5,
    r"(mamba_)?chunk_size": 16,
    r"image_size": 224,
}
HEADS = {r"(\w+_)?(attention_heads|num_heads|n_heads?|key_value_heads|kv_heads)": 2}
# For settings that some defaults leave out, though the model needs them.
MISSING = {"head_dim": 16, "num_key_value_heads": 2, "vocab_size": VOCABULARY, "pad_token_id": 0}
MISSING |= {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2, "attn_layer_indices": [1]}


def narrow(head_size):
    return {
        r"(\w+_)?(hidden_size|d_model|n_embd|embed_dim)\w*|dim|hidden_dim|embedding_size|\w+_lora_rank": 2 * head_size,
        r"upsample_groups|audio_codebook_dim": 2 * head_size,
        r"(\w+_)?head_dim|d_kv|kv_channels": head_size,
        r"qk_(rope|nope)_head_dim|rotary_dim": head_size // 2,
    }


# Rotary sections fix the head size of some models, and others can only be made shallow.
ATTEMPTS = [*(SHALLOW | HEADS | narrow(size) for size in (16, 64, 128)), SHALLOW | HEADS, SHALLOW]


class Refused(Exception):
    """pullback raised the error that it documents."""


class NotBuilt(Exception):
    """No shrunk model ran under `eager`."""


def _shrunk(config, limits):
    """Built anew from keywords, so that it derives its other settings again."""
    given = {name: value for name, value in vars(config).items() if not name.startswith("_")}
    settings, depth = {}, given.get("num_hidden_layers", 0)
    for name, value in given.items():
        most = [most for pattern, most in limits.items() if re.fullmatch(pattern, name)]
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = _shrunk(value, limits)
        elif type(value) is int and most:
            settings[name] = min(value, most[-1])
        elif type(value) is int and re.fullmatch(r"(pad|bos|eos|decoder_start)_token_id", name) and value >= VOCABULARY:
            settings[name] = 1
        elif isinstance(value, (list, tuple)) and len(value) == depth > 4:
            kinds = [own for place, own in enumerate(value) if own not in value[:place]]
            settings[name] = list(itertools.islice(itertools.cycle(kinds), 4))
        elif value is None and name in MISSING:
            settings[name] = MISSING[name]
    if "qk_rope_head_dim" in settings:
        settings.pop("head_dim", None)
    if "global_head_dim" in inspect.getsource(type(config)):  # a keyword that the config does not keep
        settings["global_head_dim"] = settings.get("head_dim", 16)
    return type(config)(**settings)


def _build(kind, config, implementation):
    return kind._from_config(copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32).eval()


def _find(config, name, default):
    for own in (config, *(getattr(config, key, None) for key in config.sub_configs)):
        if own is not None and vars(own).get(name):
            return vars(own)[name]
    return default


def _batches(model):
    """Sets of arguments to try, the fullest first."""
    names, config = inspect.signature(model.forward).parameters, model.config
    side = _find(config, "image_size", 64)
    side = (side, side) if isinstance(side, int) else tuple(side)
    channels, mels = _find(config, "num_channels", 3), _find(config, "num_mel_bins", _find(config, "feature_size", 80))
    frames = _find(config, "num_frames", 2)
    shapes = {
        "pixel_values": [(2, channels, *side), (2, frames, channels, *side)],
        "pixel_values_videos": [(2, frames, channels, *side)],
        "input_values": [(2, 4000), (2, 1, 4000), (2, _find(config, "max_length", 64), mels)],
        "input_features": [(2, 64, mels), (2, mels, 2 * _find(config, "max_source_positions", 32)), (2, 64, 160)],
        "past_values": [(2, _find(config, "context_length", 64), *rest) for rest in ((), (1,))],
        "inputs_embeds": [(2, LENGTH, _find(config, "hidden_size", 32))],
    }
    text = {name: torch.randint(3, 30, (2, LENGTH)) for name in TEXTS if name in names}
    others = [{name: torch.randn(shape)} for name in shapes if name in names for shape in shapes[name]]
    if "grid_thw" in names:  # two images of 4 by 4 patches, packed
        patch = channels * _find(config, "temporal_patch_size", 1) * _find(config, "patch_size", 14) ** 2
        others = [{next(iter(names)): torch.randn(32, patch), "grid_thw": torch.tensor([[1, 4, 4]] * 2)}]
    decoded = {name: ids for name, ids in text.items() if name != "input_ids"}
    with_text = [text | own for own in others if "inputs_embeds" not in own]
    return [*with_text, text, *(decoded | own for own in others)]


def outputs(model, batch):
    torch.manual_seed(0)  # some models draw even when they evaluate
    with torch.no_grad():
        results = model(**batch)
    if not isinstance(results, dict):
        results = dict(enumerate(results if type(results) is tuple else [results]))
    return {name: x for name, x in results.items() if isinstance(x, torch.Tensor) and x.is_floating_point()}


def _eager_model(kind, config):
    with torch.device("meta"):
        count = sum(x.numel() for x in _build(kind, config, "eager").parameters())
    if count > MOST_PARAMETERS:
        raise NotBuilt(f"{count} parameters")
    model = _build(kind, config, "eager")
    with torch.no_grad():  # the usual small weights and closed gates would hide what attention does
        for x in model.parameters():
            if x.is_floating_point():
                x.normal_(0, (2 * x[0].numel()) ** -0.5) if x.ndim > 1 and x.numel() else x.add_(0.1)
    error = NotBuilt("no finite output")
    for batch in _batches(model):
        try:
            results = outputs(model, batch)
        except Exception as raised:
            error = raised if isinstance(error, NotBuilt) or "input_ids" in batch else error
        else:
            if results and not any(x.isnan().any() for x in results.values()):
                return model, batch
    raise error


def _class_of(model_type):
    name = CLASS_NAMES[model_type]
    try:
        return getattr(transformers, name if isinstance(name, str) else name[0])
    except Exception as error:
        raise NotBuilt(repr(error)) from error


@functools.lru_cache(maxsize=1)
def _first_that_runs(kind):
    """Its config, the eager model and an unpadded batch."""
    errors = []
    for limits in ATTEMPTS:
        try:
            return (config := _shrunk(kind.config_class(), limits)), *_eager_model(kind, config)
        except Exception as error:
            errors.append(repr(error)[:150])
    raise NotBuilt(errors[0])


def stock(model_type):
    """An eager model and an unpadded batch."""
    return _first_that_runs(_class_of(model_type))[1:]


def twins(model_type):
    """Our model, the eager one with the same weights, and an unpadded batch."""
    kind = _class_of(model_type)
    try:
        accepted = kind._supports_sdpa or kind._supports_flex_attn
    except Exception as error:  # a stand-in for a class whose library is missing
        raise NotBuilt(repr(error)) from error
    if not accepted:
        raise Refused
    config, eager, batch = _first_that_runs(kind)
    try:
        ours = _build(kind, config, "pullback")
    except ValueError as error:
        if 'attn_implementation="pullback"' in str(error):
            raise Refused from error
        raise
    ours.load_state_dict(eager.state_dict())
    for mine, theirs in zip(ours.buffers(), eager.buffers(), strict=True):
        mine.copy_(theirs)
    return ours, eager, batch
