"""A LoRA adapter in PEFT's format, both ways: adapter_config.json, and the tensors beside it."""

import collections
import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from gpt2_jax.checkpoint import weights
from gpt2_jax.checkpoint.generation import OURS
from gpt2_jax.checkpoint.tensors import Tensor
from gpt2_jax.checks import check_integer
from gpt2_jax.models import Config, GPT2Config, Model, adapter_parameters
from gpt2_jax.models.lora import Update, lora_targets, with_updates, with_whole_parameters, without_updates
from gpt2_jax.models.names import saved_names

_PREFIX, _A, _B = "base_model.model.", ".lora_A.weight", ".lora_B.weight"
# The fields that are honoured, and then those that change no output. Any other that is set turns on a variant of LoRA.
_KNOWN = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "target_modules", OURS),
    *("exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "ensure_weight_tying"),
    *("base_model_name_or_path", "revision", "task_type", "auto_mapping", "peft_version", "inference_mode"),
    *("lora_dropout", "eva_config", "megatron_core", "qalora_group_size", "runtime_config"),
    "fan_in_fan_out",  # It tells how the base's matrices lie. A and B are the same either way.
}
# The other ways to start an adapter, such as PiSSA, also change the base's weights.
_HARMLESS = {"init_lora_weights": (True, "gaussian", "eva", "orthogonal"), "bias": ("none",)}
_SAME_BASE = "check that it was trained on this base model"


class Adapter(NamedTuple):
    fields: dict[str, Any]
    factors: dict[str, Tensor]  # the A and B of each matrix
    whole: dict[str, Tensor]  # tensors that take the place of the base's


def check_fields(fields: Mapping[str, Any]) -> None:
    if (kind := fields.get("peft_type")) != "LORA":
        raise ValueError(f"its peft_type is {kind!r}, and only 'LORA' is supported")
    for name, value in fields.items():
        if value and name not in _KNOWN and value not in _HARMLESS.get(name, ()):
            raise ValueError(
                f"{name!r} is {value!r}, which is not supported: merge the adapter with PEFT, and load that"
            )


def read_adapter(fields: dict[str, Any], saved: Mapping[str, Tensor]) -> Adapter:
    tensors = {name.removeprefix(_PREFIX).replace("_orig_mod.", ""): tensor for name, tensor in saved.items()}
    factors = {name: tensor for name, tensor in tensors.items() if ".lora_" in name}
    return Adapter(fields, factors, {name: tensor for name, tensor in tensors.items() if name not in factors})


def replace_whole(adapter: Adapter, config: Config, base: Mapping[str, Tensor]) -> tuple[Config, dict[str, Tensor]]:
    """The base's config and tensors, with the modules that the adapter has whole. Those may extend the vocabulary."""
    whole, embedding = dict(adapter.whole), saved_names(config, "wte")[0] + ".weight"
    if config.tie_word_embeddings and (table := whole.get(embedding) or whole.get(weights.HEAD)):
        # PEFT trains a copy of the one that it is asked for, and leaves the other as it was.
        other = table if adapter.fields.get("ensure_weight_tying") else base[embedding]
        whole = dict.fromkeys((embedding, weights.HEAD), other) | whole
    if embedding in whole and len(whole[embedding].shape) == 2:
        config = dataclasses.replace(config, vocab_size=whole[embedding].shape[0])
    return weights.fit_to_tensors(config, {**base, **whole})


def apply_adapter(adapter: Adapter, model: Model) -> Model:
    """`model` has the tensors of `replace_whole`."""
    fields, factors, updates = adapter.fields, dict(adapter.factors), {}

    def read(name: str, shape: tuple[int, int]) -> jax.Array:
        if (tensor := factors.pop(name, None)) is None:
            raise ValueError(f"the adapter has no tensor {name}: {_SAME_BASE}")
        if tensor.shape != shape or tensor.dtype not in weights.FLOATS:
            raise ValueError(f"its {name} is {tensor.dtype} {tensor.shape}, and must be floats {shape}: {_SAME_BASE}")
        return jax.device_put(weights.finite(name, tensor.read(), np.float32))

    whole = weights.parameters_in(model, adapter.whole)
    for name, target in lora_targets(model).items():
        if _is_target(fields, name):
            if f"{target.module}.weight" in whole:
                raise ValueError(f"it has an update for {name}, and replaces that or a matrix that we stack with it")
            rank = check_integer("r", _by_pattern(fields.get("rank_pattern"), name, fields.get("r", 8)), 1)
            alpha = _by_pattern(fields.get("alpha_pattern"), name, fields.get("lora_alpha", 8))
            if not isinstance(alpha, int | float) or not math.isfinite(alpha):
                raise ValueError(f"lora_alpha must be a number, got {alpha!r}")
            alpha *= math.sqrt(rank) if fields.get("use_rslora") else 1.0  # That scales by alpha / sqrt(rank).
            a, b = read(name + _A, (rank, target.inputs)), read(name + _B, (len(target.rows), rank))
            updates[name] = Update(a, b, alpha, target.rows.start)
    if factors:
        raise ValueError(
            f"its tensor {min(factors)!r} is not an update of a matrix that it targets in this model's blocks:"
            f" {_SAME_BASE}. Updates of the embedding or the head are not supported"
        )
    if not updates and not whole:
        raise ValueError(f"its target_modules match none of this model's matrices: {_SAME_BASE}")
    return with_updates(with_whole_parameters(model, whole), updates)


def _is_target(fields: Mapping[str, Any], name: str) -> bool:
    targets, layers = fields.get("target_modules"), fields.get("layers_to_transform")
    is_whole = any(re.fullmatch(rf"(.*\.)?{module}(\..*)?", name) for module in fields.get("modules_to_save") or ())
    if is_whole or _matches(fields.get("exclude_modules") or [], name):
        return False
    if isinstance(targets, list) and name not in targets and layers not in (None, []):
        return _matches(targets, name) and int(name.split(".")[2]) in np.atleast_1d(layers)
    return targets == "all-linear" or _matches(targets or [], name)


def _matches(modules: str | list[str], name: str) -> bool:
    """A string is a regular expression for the whole name. A list has the ends of names."""
    if isinstance(modules, str):
        return bool(re.fullmatch(modules, name))
    return any(f".{name}".endswith(f".{module}") for module in modules)


def _by_pattern(patterns: Mapping[str, Any] | None, name: str, default: Any) -> Any:
    return next((value for key, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", name)), default)


def write_adapter(model: Model) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """adapter_config.json's fields, but for the base's name, and the tensors."""
    every = lora_targets(model)
    updates = {name: target.update for name, target in every.items() if target.update is not None}
    tensors = weights.to_tensors(base := without_updates(model), only=adapter_parameters(base))
    if model.lm_head is None and (table := tensors.get(saved_names(model.config, "wte")[0] + ".weight")) is not None:
        tensors[weights.HEAD] = table
    whole = sorted({name.rpartition(".")[0] for name in tensors})
    for name, update in updates.items():
        for key, factor in ((name + _A, update.a), (name + _B, update.b)):
            tensors[key] = weights.finite(key, np.asarray(factor[...]), np.float32)

    ends = sorted({name.split(".", 3)[3] for name in updates})  # the same in every block, as a rule
    is_uniform = {name for name in every if _matches(ends, name)} == updates.keys()
    fields: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "target_modules": ends if is_uniform else list(updates),
        "modules_to_save": whole or None,
        "fan_in_fan_out": isinstance(model.config, GPT2Config),
    }
    ranks = {name: update.a.shape[0] for name, update in updates.items()}
    alphas = {name: int(u.alpha) if u.alpha == int(u.alpha) else u.alpha for name, u in updates.items()}
    for field, patterns, values in (("r", "rank_pattern", ranks), ("lora_alpha", "alpha_pattern", alphas)):
        usual = collections.Counter(list(values.values()) or [8]).most_common(1)[0][0]
        fields |= {field: usual, patterns: {name: value for name, value in values.items() if value != usual}}
    return fields, {_PREFIX + name: tensor for name, tensor in tensors.items()}
