"""generation_config.json, both ways: transformers' options as options of `lm.generate` that give the same text."""

from collections.abc import Mapping
from typing import Any

import numpy as np

OURS = "gpt2_jax"  # In config.json and here, the entry for what transformers has no field for.

# The options that both libraries have, each with its JSON type and the value at which it does nothing.
_ALWAYS: dict[str, tuple[type, Any]] = {
    "max_new_tokens": (int, None),
    "max_length": (int, None),
    "min_new_tokens": (int, 0),
    "repetition_penalty": (float, 1),
    "no_repeat_ngram_size": (int, 0),
    "bad_words_ids": (list, []),
    "suppress_tokens": (list, []),
    "stop_strings": (list, []),
    "do_sample": (bool, False),
    "num_beams": (int, 1),
    "num_return_sequences": (int, 1),
}
_SAMPLING = {"temperature": (float, 1), "top_k": (int, 0), "top_p": (float, 1), "min_p": (float, 0)}
_BEAMS = {"length_penalty": (float, 1), "early_stopping": (object, False)}
_SHARED = _ALWAYS | _SAMPLING | _BEAMS
_DEFAULT_TOP_K = 50  # transformers samples with this where the file gives none

# The options that only transformers has, each with the values besides null at which it does nothing.
_LACKED: dict[str, tuple[Any, ...]] = {
    "min_length": (0, 1),
    "encoder_repetition_penalty": (1,),
    "encoder_no_repeat_ngram_size": (0,),
    "guidance_scale": (1,),
    "token_healing": (False,),
    **dict.fromkeys(("begin_suppress_tokens", "sequence_bias", "force_words_ids", "constraints"), ([], {})),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"), ()),
    **dict.fromkeys(("max_time", "watermarking_config", "dola_layers"), ()),
}
_LACKED_IN_SAMPLING = {"typical_p": (1,), "epsilon_cutoff": (0,), "eta_cutoff": (0,), "top_h": ()}
_LACKED_IN_BEAMS = {"num_beam_groups": (1,), "renormalize_logits": (False,), "do_sample": (False,)}
_LACKED_IN_GREEDY = {"penalty_alpha": (0,)}
_OPTIONS = frozenset({*_SHARED, *_LACKED, *_LACKED_IN_SAMPLING, *_LACKED_IN_BEAMS, *_LACKED_IN_GREEDY})


def legacy_options(config: Mapping[str, Any]) -> dict[str, Any]:
    """The options in an older config.json. Those spell out every default, and max_length's is 20."""
    return {name: value for name, value in config.items() if name in _OPTIONS and (name, value) != ("max_length", 20)}


def without_options(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in _OPTIONS and name != OURS}


def read_options(saved: Mapping[str, Any], context: int) -> dict[str, Any]:
    """The options that have an effect, but for the EOS. `context` is the most tokens that the model takes."""
    given: dict[str, Any] = {"top_k": _DEFAULT_TOP_K} | {
        name: value for name, value in saved.items() if value is not None
    }
    if isinstance(given.get("stop_strings"), str):
        given["stop_strings"] = [given["stop_strings"]]
    for name, (kind, _) in _SHARED.items():
        if name in given and not isinstance(given[name], int | float if kind is float else kind):
            raise _refusal(f"{name} must be of type {kind.__name__}, got {given[name]!r}")
    samples, has_beams = given.get("do_sample"), given.get("num_beams", 1) > 1
    lacked = _LACKED | (_LACKED_IN_BEAMS if has_beams else _LACKED_IN_SAMPLING if samples else _LACKED_IN_GREEDY)
    for name, idle in lacked.items():
        if name in given and given[name] not in idle:
            raise _refusal(f"{name}={given[name]!r} is not supported{' with num_beams' * (name in _LACKED_IN_BEAMS)}")
    active = _ALWAYS | _SAMPLING | (_BEAMS if has_beams else {})
    options = {name: given[name] for name, (_, idle) in active.items() if given.get(name, idle) != idle}
    if not samples:
        # Sampling options wait for a call that samples. transformers' own default is not the checkpoint's choice.
        if options.keys() & _SAMPLING == {"top_k"} and options["top_k"] == _DEFAULT_TOP_K:
            del options["top_k"]
        options |= {"do_sample": False} if options.keys() & _SAMPLING else {}
    if "max_new_tokens" in options or options.get("max_length", 0) >= context:
        options.pop("max_length", None)
    return options | given.get(OURS, {})


def _refusal(cause: str) -> ValueError:
    return ValueError(
        f"{cause}: correct or remove it, or leave out the checkpoint's generation options with generation_defaults={{}}"
        " (--no-generation-defaults)"
    )


def write_options(options: Mapping[str, Any], carried: Mapping[str, Any], context: int) -> dict[str, Any]:
    """Fields that give `options` again. `carried` are those that the model came with, which stay if they still do."""
    options = {name: _plain(value) for name, value in options.items() if value is not None}
    ends = {"eos_token_id": options.pop("eos_token_id")} if options.get("eos_token_id", []) != [] else {}
    if read_options(carried, context) == options:
        return dict(carried) | ends
    samples = options.get("do_sample", not _SAMPLING.keys().isdisjoint(options)) and options.get("temperature") != 0
    # transformers has no place for the other options, nor for a list with a number for each prompt.
    shared = _ALWAYS | (_SAMPLING if samples else {}) | (_BEAMS if options.get("num_beams", 1) > 1 else {})
    fields = {"do_sample": True, "top_k": 0} if samples else {}
    for name, (kind, _) in shared.items():
        if name in options and name != "do_sample" and (kind is list or not isinstance(options[name], list)):
            fields[name] = options[name]
    ours = {name: value for name, value in options.items() if name not in fields}
    return without_options(carried) | ends | fields | ({OURS: ours} if ours else {})


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple | set | range):
        return [_plain(item) for item in value]
    return np.asarray(value).tolist() if hasattr(value, "shape") else value
