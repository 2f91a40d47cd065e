"""The flags that commands share. Each is a keyword of the Python API, with dashes, and the API checks its value."""

import functools
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from gpt2_jax.data.text import MAX_LINE_CHARACTERS, read_text

DEFAULT_MODEL = "openai-community/gpt2"

type Options = dict[str, Any]
type Command = Callable[..., None]


class Flag(NamedTuple):
    type: Any
    help: str
    panel: str
    metavar: str | None = None
    parse: Callable[[Any], Any] = lambda value: value
    spelling: str | None = None  # if it is not the keyword with dashes


def _id_sequences(values: list[str]) -> list[list[int]]:
    try:
        return [[int(id) for id in value.split(",")] for value in values]
    except ValueError:
        raise ValueError(f"expected token ids with commas between them, such as 464,3290, got {values}") from None


def _ids(values: list[str]) -> list[int]:
    return [id for sequence in _id_sequences(values) for id in sequence]


def _newlines(values: list[str]) -> list[str]:
    return [value.replace("\\n", "\n") for value in values]


def _early_stopping(value: str) -> bool | str:
    return {"true": True, "false": False}.get(value.lower(), value)


def _logit_bias(values: list[str]) -> dict[int, float]:
    try:
        biases = {int(id): float(bias) for id, bias in (value.split("=") for value in values)}
    except ValueError:
        raise ValueError(f"--logit-bias takes a token's id and a number, such as 198=-5, got {values}") from None
    if len(biases) < len(values):
        raise ValueError(f"--logit-bias has an id more than once, in {values}: give each one bias")
    return biases


def _json_schema(value: str) -> Any:
    is_file = not value.lstrip().startswith("{")
    source = "".join(read_text(Path(value), max_characters=MAX_LINE_CHARACTERS)) if is_file else value
    try:
        return json.loads(source)
    except (ValueError, RecursionError) as error:
        name = value if is_file else "--json-schema"
        raise ValueError(f'{name} is not JSON ({error}): write a schema such as {{"type": "integer"}}') from None


LOADING = {
    "model": Flag(str, f"A hub name or a folder. By default {DEFAULT_MODEL}.", "Model", "NAME"),
    "revision": Flag(str, "A hub model's branch, tag or commit.", "Model"),
    "subfolder": Flag(str, "The folder inside the repository that holds the model.", "Model"),
    "adapter": Flag(str, "A LoRA adapter for the model, in PEFT's format: a hub name or a folder.", "Model", "NAME"),
    "dtype": Flag(str, "float16, bfloat16 or float32. By default float16 on a GPU, float32 on a CPU.", "Model"),
    "backend": Flag(str, "auto, pallas, triton, reference or interpret. By default auto.", "Model"),
    "window": Flag(int, "Attend to only this many earlier tokens.", "Model"),
    "cache_dtype": Flag(str, "Of the keys and values: int8, int4 or a float. By default --dtype.", "Model"),
    "tokenizer": Flag(str, "Take the tokenizer from this other hub name or folder.", "Model", "NAME"),
    "split_special_tokens": Flag(bool, "Read <|endoftext|> and its like as plain text.", "Model"),
    "generation_defaults": Flag(
        bool, "Ignore generation_config.json's options.", "Model", None, lambda _: {}, "--no-generation-defaults"
    ),
}
ENGINE = {
    "max_batch_size": Flag(
        int, "Decode at most this many prompts at once. By default, what suits the device.", "Model"
    ),
    "cache_tokens": Flag(int, "Keep keys and values for at most this many tokens, over all prompts.", "Model"),
}
DECODING = {
    "max_new_tokens": Flag(int, "Stop after this many tokens.", "Stopping"),
    "max_length": Flag(int, "Stop when the prompt and its completion have this many tokens.", "Stopping"),
    "truncate": Flag(str, "Cut the start off a prompt that is too long, instead of refusing it.", "Stopping", "left"),
    "min_new_tokens": Flag(int, "Ban EOS until there are this many.", "Stopping"),
    "stop_strings": Flag(
        list[str], r"Stop before this text; \n is a newline. Repeatable.", "Stopping", "TEXT", _newlines
    ),
    "stop_ids": Flag(list[str], "Stop after this sequence. Repeatable.", "Stopping", "ID,ID", _id_sequences),
    "eos_token_id": Flag(list[int], "End at this id, not the model's EOS. Repeatable.", "Stopping", "ID"),
    "do_sample": Flag(
        bool,
        "Sample, which the next four flags imply, or be greedy. By default, as the checkpoint says, or else greedy.",
        "Sampling",
        spelling="--do-sample/--no-do-sample",
    ),
    "temperature": Flag(float, "Divide the logits by this. 0 is greedy.", "Sampling"),
    "top_k": Flag(int, "Keep the k likeliest tokens.", "Sampling"),
    "top_p": Flag(float, "Keep the fewest tokens whose probabilities reach p.", "Sampling"),
    "min_p": Flag(float, "Keep tokens at least p times as likely as the likeliest.", "Sampling"),
    "seed": Flag(int, "Make the draws repeatable.", "Sampling"),
    "repetition_penalty": Flag(float, "Above 1, makes tokens that have appeared less likely.", "Rules"),
    "presence_penalty": Flag(float, "Taken from the logit of each token that has appeared.", "Rules"),
    "frequency_penalty": Flag(float, "Taken from a token's logit for each time that it has appeared.", "Rules"),
    "penalty_window": Flag(int, "The penalties look back only this many tokens.", "Rules"),
    "no_repeat_ngram_size": Flag(int, "Never repeat a run of this many tokens.", "Rules"),
    "bad_words": Flag(
        list[str], "Ban this text, with or without a space before it. Repeatable.", "Rules", "TEXT", _newlines
    ),
    "bad_words_ids": Flag(list[str], "Ban this sequence. Repeatable.", "Rules", "ID,ID", _id_sequences),
    "suppress_tokens": Flag(list[str], "Ban each of these ids. Repeatable.", "Rules", "ID,ID", _ids),
    "logit_bias": Flag(list[str], "Add X to this token's logit. Repeatable.", "Rules", "ID=X", _logit_bias),
    "json_schema": Flag(str, "Write only JSON that fits this schema.", "Rules", "JSON|FILE", _json_schema),
    "regex": Flag(str, "Write only text that matches this regular expression.", "Rules"),
    "choices": Flag(list[str], "Write exactly one of these texts. Repeatable.", "Rules", "TEXT", _newlines),
}
BEAMS = {
    "num_beams": Flag(int, "Search with this many beams.", "Beam search"),
    "length_penalty": Flag(float, "A beam's score is divided by its length to this power.", "Beam search"),
    "early_stopping": Flag(str, "When the search may end.", "Beam search", "true|false|never", _early_stopping),
}
RESULTS = {
    "num_return_sequences": Flag(int, "Give this many completions of each prompt, as JSON Lines.", "Options"),
    "top_logprobs": Flag(int, "List this many likeliest ids for each token, as JSON Lines.", "Options"),
}


def with_flags(**groups: dict[str, Flag]) -> Callable[[Command], Command]:
    """Shows typer a group's flags in place of the parameter of that name, which gets those that were given."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**values: Any) -> None:
            for group, flags in groups.items():
                given = {name: value for name in flags if (value := values.pop(name)) is not None}
                values[group] = {name: flags[name].parse(value) for name, value in given.items()}
            command(**values)

        own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name not in groups]
        shared = [_parameter(name, flag) for flags in groups.values() for name, flag in flags.items()]
        run.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
        return run

    return decorate


def _parameter(name: str, flag: Flag) -> inspect.Parameter:
    spelling = flag.spelling or "--" + name.replace("_", "-")
    option = typer.Option(spelling, help=flag.help, rich_help_panel=flag.panel, metavar=flag.metavar)
    annotation: Any = Annotated[flag.type | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
