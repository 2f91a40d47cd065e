"""config.json, both ways: the model's config, how it is quantised, and the settings that were chosen on loading it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from gpt2_jax.checkpoint.generation import OURS
from gpt2_jax.checks import check_integer
from gpt2_jax.models import LLAMA_TYPES, Config, GPT2Config, LlamaConfig, Model, RopeConfig
from gpt2_jax.quantize import QuantizationConfig
from gpt2_jax.tokenization import Tokenizer

_QUANT_METHOD = "gpt2-jax"
_QUANTIZATION_VERSION = 1  # docs/quantising.md defines that format.
_SETTINGS_VERSION = 2  # A folder of version 1 has no entry for settings.

_ARCHITECTURES = {"gpt2": "GPT2LMHeadModel"} | {kind: f"{kind.capitalize()}ForCausalLM" for kind in LLAMA_TYPES}
# transformers takes these names for GPT-2's fields too.
_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
# What transformers assumes of a field that the file leaves out.
_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "gpt2": {"bos_token_id": 50256, "eos_token_id": 50256},
    "llama": {"bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 2048},
    "mistral": {"bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 131072}
    | {"num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "glm": {"eos_token_id": [151329, 151336, 151338], "max_position_embeddings": 131072, "rms_norm_eps": 1.5625e-7}
    | {"num_key_value_heads": 2, "head_dim": 128, "attention_bias": True, "partial_rotary_factor": 0.5},
}
# The fields that only some of the Llama family heed.
_HEEDED_BY = {
    "attention_bias": ("llama", "qwen2", "qwen3", "glm"),
    "mlp_bias": ("llama",),
    "sliding_window": ("mistral", "qwen2", "qwen3"),
}
# Other spellings of what `write_config` writes. Carried over to a saved model, they could contradict it.
_SPELLINGS = frozenset({*_ALIASES, "rope_parameters", "original_max_position_embeddings", "layer_types", "torch_dtype"})


class Description(NamedTuple):
    config: Config
    quantization: QuantizationConfig | None
    settings: dict[str, Any]  # `window` and `cache_dtype`, if the model was saved with them


def read_config(saved: Mapping[str, Any]) -> Description:
    """Refuses what would change the output and is not supported. Other fields, such as dropout rates, do not."""
    if (kind := saved.get("model_type", "gpt2")) not in tuple(_ARCHITECTURES):
        raise ValueError(f"its model_type is {kind!r}, and only these are supported: {', '.join(_ARCHITECTURES)}")
    if saved.get("is_causal") is False:
        raise ValueError("is_causal is false, and only a model that reads from left to right is supported")
    if saved.get("per_layer_config"):
        raise ValueError("per_layer_config is not supported: every layer must have the same config")
    saved = _DEFAULTS[kind] | dict(saved)
    bos, eos = token_ids(saved, "bos_token_id"), token_ids(saved, "eos_token_id")
    saved |= {"bos_token_id": next(iter(bos), None), **_eos_fields(eos)}
    config = _read_gpt2(saved) if kind == "gpt2" else _read_llama(saved)
    return Description(config, _read_quantization(saved.get("quantization_config")), read_settings(saved))


def read_settings(saved: Mapping[str, Any]) -> dict[str, Any]:
    entry = _our_entry(saved.get(OURS), _SETTINGS_VERSION)
    return {name: entry[name] for name in ("window", "cache_dtype") if name in entry}


def write_settings(model: Model) -> dict[str, Any]:
    settings = {"window": model.window, "cache_dtype": None if model.cache_dtype is None else model.cache_dtype.name}
    settings = {name: value for name, value in settings.items() if value is not None}
    return {OURS: {"format_version": _SETTINGS_VERSION} | settings} if settings else {}


def _fields(cls: type, saved: Mapping[str, Any]) -> dict[str, Any]:
    return {field.name: saved[field.name] for field in dataclasses.fields(cls) if field.name in saved}


def _read_gpt2(saved: dict[str, Any]) -> GPT2Config:
    return GPT2Config(
        **_fields(GPT2Config, saved | {_ALIASES[name]: saved[name] for name in _ALIASES if name in saved})
    )


def _read_llama(saved: dict[str, Any]) -> LlamaConfig:
    kind = saved["model_type"]
    fields = {
        name: value for name, value in _fields(LlamaConfig, saved).items() if kind in _HEEDED_BY.get(name, [kind])
    }
    if kind.startswith("qwen") and not saved.get("use_sliding_window"):
        fields["sliding_window"] = None
    fields.setdefault("rms_norm_eps", 1e-6)
    fields["rope_parameters"] = _read_rope(saved)
    config = LlamaConfig(**fields)
    if config.sliding_window is None:
        return config
    first = saved["max_window_layers"] if kind.startswith("qwen") else 0
    by_default = ["full_attention" if i < first else "sliding_attention" for i in range(config.num_hidden_layers)]
    if (layer_types := set(saved.get("layer_types") or by_default)) == {"sliding_attention"}:
        return config
    if layer_types == {"full_attention"} or config.sliding_window >= config.max_position_embeddings:
        return dataclasses.replace(config, sliding_window=None)
    raise ValueError("layer_types or max_window_layers gives only some layers a sliding window, which is not supported")


def _read_rope(saved: Mapping[str, Any]) -> RopeConfig:
    """transformers 5 has `rope_parameters`. Version 4 has `rope_scaling`, with the other fields beside it."""
    rope = {name: saved.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    rope |= saved.get("rope_scaling") or saved.get("rope_parameters") or {}
    rope = {name: value for name, value in rope.items() if value is not None and name != "finetuned"}
    rope.setdefault("rope_type", rope.pop("type", "default"))
    if rope["rope_type"] in ("llama3", "yarn"):
        name, context = "original_max_position_embeddings", saved["max_position_embeddings"]
        rope[name] = check_integer(name, saved.get(name) or rope.get(name, context), 1)
        if rope["rope_type"] == "yarn":
            rope.setdefault("factor", context / rope[name])
    config = RopeConfig(**(known := _fields(RopeConfig, rope)))
    if unknown := sorted(rope.keys() - known.keys()):
        raise ValueError(f"the RoPE field {unknown[0]!r} is not supported")
    if config.partial_rotary_factor != 1 and saved["model_type"] != "glm":
        raise ValueError("partial_rotary_factor is supported only for the model_type 'glm'")
    return config


def _read_quantization(entry: Any) -> QuantizationConfig | None:
    if not entry:
        return None
    if not isinstance(entry, dict) or entry.get("quant_method") != _QUANT_METHOD:
        raise ValueError(
            "another library's quantization_config is not supported: load the weights that it was made from"
        )
    entry = _our_entry(entry, _QUANTIZATION_VERSION)
    return QuantizationConfig.parse(f"int{entry['bits']}", entry["group_size"])


def _our_entry(entry: Any, newest: int) -> dict[str, Any]:
    if entry and (version := check_integer("format_version", entry["format_version"], 1)) > newest:
        raise ValueError(f"it has format version {version}, and this release reads up to {newest}: upgrade gpt2-jax")
    return entry or {}


def write_config(model: Model, carried: Mapping[str, Any]) -> dict[str, Any]:
    """`carried` is the config.json that the model came with. Its fields stay, where the model has no say in them."""
    config, fields = model.config, dataclasses.asdict(model.config)
    if fields.pop("other_eos_token_ids"):
        fields["eos_token_id"] = list(config.eos_token_ids)
    kind = fields.setdefault("model_type", "gpt2")
    if isinstance(config, LlamaConfig):
        # RoPE in transformers 4's spelling, which version 5 reads too. Version 4 would pass over the newer one.
        rope = {
            name: value for name, value in fields.pop("rope_parameters").items() if value != getattr(RopeConfig, name)
        }
        fields["rope_theta"] = rope.pop("rope_theta", RopeConfig.rope_theta)
        fields["partial_rotary_factor"] = rope.pop("partial_rotary_factor", 1.0)
        fields["rope_scaling"] = rope or None
        if kind.startswith("qwen"):
            fields |= {"use_sliding_window": config.sliding_window is not None, "max_window_layers": 0}
    # Biases and norms are always float32, so that is the one dtype that holds every tensor exactly.
    fields |= {"architectures": [_ARCHITECTURES[kind]], "dtype": "float32"}
    if quantization := QuantizationConfig.of(model):
        header = {"quant_method": _QUANT_METHOD, "format_version": _QUANTIZATION_VERSION}
        fields["quantization_config"] = header | dataclasses.asdict(quantization)
    if carried.get("model_type", kind) != kind:
        carried = {}
    kept = {name: carried[name] for name in carried if name not in {*_SPELLINGS, OURS, "quantization_config"}}
    fields = {"pad_token_id": None} | kept | fields | write_settings(model)
    again = read_config(fields).config
    if lost := [name for name, value in vars(config).items() if getattr(again, name) != value]:
        raise ValueError(f"cannot save the model: a config.json of model_type {kind!r} has no place for its {lost[0]}")
    return fields


def token_ids(saved: Mapping[str, Any], name: str) -> list[int]:
    value = saved.get(name)
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if any(type(id) is not int for id in ids):
        raise ValueError(f"{name} must be an id, a list of ids or null, got {value!r}")
    return ids


def _eos_fields(ids: list[int]) -> dict[str, Any]:
    return {"eos_token_id": next(iter(ids), None), "other_eos_token_ids": tuple(ids[1:])}


def fit_token_ids(config: Config, tokenizer: Tokenizer, stops: list[int]) -> tuple[Config, list[int]]:
    """The config with a BOS and an EOS that are special tokens, and the ids that end a generated text.

    `stops` are generation_config.json's EOS ids. A model with a vocabulary of its own often keeps its family's default
    id, such as 50256, which is then a word or nothing at all: the tokenizer's token takes its place. Any other word
    was chosen, so generation stops at it, but it does not mark where a document starts or ends.
    """
    defaults = _DEFAULTS[getattr(config, "model_type", "gpt2")]
    left_overs = {50256, *token_ids(defaults, "bos_token_id"), *token_ids(defaults, "eos_token_id")}

    def is_left_over(id: int) -> bool:
        return not 0 <= id < config.vocab_size or (id in left_overs and id not in tokenizer.special_ids)

    def special(id: int | None, own: int | None) -> int | None:
        if id is None or (id in tokenizer.special_ids and not is_left_over(id)):
            return id
        return own if own is not None and own < config.vocab_size else None if is_left_over(id) else id

    def mended(ids: list[Any]) -> list[int]:
        replaced = (eos if id is None or is_left_over(id) else id for id in ids)
        return [id for id in dict.fromkeys(replaced) if id is not None]

    bos, eos = (
        special(config.bos_token_id, tokenizer.bos_token_id),
        special(config.eos_token_id, tokenizer.eos_token_id),
    )
    stops = mended(stops or list(config.eos_token_ids))
    # A model tuned to end its turns with a token of its own lists that beside its EOS.
    eos_ids = mended([eos, *config.other_eos_token_ids, *(stops if eos in stops else ())])
    return dataclasses.replace(config, bos_token_id=bos, **_eos_fields(eos_ids)), stops
