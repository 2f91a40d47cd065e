import functools
import json
import re

import jsonschema
import numpy as np
import pytest

from gpt2_jax import LanguageModel, Request
from gpt2_jax.engine.executor import Executor
from gpt2_jax.engine.grammar import Grammar
from gpt2_jax.tokenization import Tokenizer, read_tokenizer
from tests.checkpoints import SINGLE
from tests.conftest import GOLDEN
from tests.generation.conftest import SMALL
from tests.models import tiny_model


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SHORT = {"type": "string", "maxLength": 6}
TREE = {"$defs": {"tree": {"anyOf": [{"type": "null"}, record(a={"$ref": "#/$defs/tree"})]}}, "$ref": "#/$defs/tree"}
GRAMMARS = [
    {"json_schema": record(name=SHORT, age={"type": "integer", "minimum": 0, "maximum": 120})},
    {"json_schema": {"type": "array", "items": {"enum": ["né", 1.5, None, 'a"b']}, "minItems": 2, "maxItems": 4}},
    {"json_schema": record(id={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}, ok={"type": "boolean"})},
    {"json_schema": TREE},
    {"json_schema": {"type": "array", "prefixItems": [SHORT, {"const": "🙂"}], "items": False, "minItems": 2}},
    {"regex": r"\d{4}-[\d_]\d-\d\d"},
    {"regex": r" (the|The) [a-z]{1,5}( fox)?\."},
    {"regex": r"^[à-ü🙂]{2,4}/\n$"},
    {"regex": r"(?s).{3}"},
    {"choices": ["yes", "yes, sir", " no", "a|b", '"\\\n\x01', "日本", "<|endoftext|>"]},
]


def fits(text, json_schema=None, regex=None, choices=None):
    if json_schema:
        return jsonschema.Draft202012Validator(json_schema).is_valid(json.loads(text))
    return bool(re.fullmatch(regex, text, re.ASCII)) if regex else text in choices


def sentencepiece():
    """Llama 2's kind: a space is ▁, one is put before a text, and a byte stands in for a missing character."""
    merges = [["▁", "t"], ["h", "e"], ["▁t", "he"], ['"', ":"], ["▁", '"'], ["n", "a"], ["y", "e"], ['"', ","]]
    pieces = [
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        "▁",
        *map(chr, range(33, 127)),
        *map("".join, merges),
    ]
    space = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    steps = [
        space,
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    vocab = {piece: id for id, piece in enumerate(pieces)}
    return Tokenizer(
        {
            "added_tokens": [{"id": 0, "content": "</s>", "special": True}],
            "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
            "model": {"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": True},
            "decoder": {"type": "Sequence", "decoders": steps},
        }
    )


@functools.cache
def model_with(kind):
    """They have the same shapes, and so share their programs."""
    tokenizer = sentencepiece() if kind == "sentencepiece" else read_tokenizer(kind)
    return LanguageModel(tiny_model(vocab_size=364, n_positions=128, **SMALL), tokenizer, max_batch_size=4)


@pytest.fixture
def lm():
    return model_with(SINGLE)


@pytest.mark.parametrize(
    "kind", [SINGLE, pytest.param("sentencepiece", marks=pytest.mark.slow)], ids=["bytes", "pieces"]
)
def test_every_finished_sample_validates(kind):
    requests = [Request("the", **grammar) for grammar in GRAMMARS]
    results = model_with(kind).generate(requests, temperature=1, seed=0, num_return_sequences=20, max_new_tokens=120)
    for grammar, samples in zip(GRAMMARS, results, strict=True):
        assert {one.finish_reason for one in samples} <= {"stop", "eos"}
        assert [one.text for one in samples if not fits(one.text, **grammar)] == []
        assert len({one.text for one in samples}) > 1


@pytest.mark.parametrize(
    "kind", [SINGLE, "sentencepiece", GOLDEN / "reports" / "normalizer"], ids=lambda one: str(one)[-6:]
)
@pytest.mark.parametrize("most", [1, 3, 64])
def test_any_walk_through_the_masks_validates(kind, most):
    """With no model. The last tokenizer changes the text that it encodes, so its own ids cannot be forced."""
    tokenizer, rng = model_with(kind).tokenizer, np.random.default_rng(most)
    for grammar in GRAMMARS * 3:
        matcher, ids, outcome = Grammar(tokenizer, 364, (), **grammar).matcher(), [], None
        while outcome is None:
            steps = matcher.prepare(most)
            assert 1 <= steps == matcher.prepare(most) <= most  # A launch may be lost, and planned again.
            allowed = np.flatnonzero(np.unpackbits(matcher.allowed.view(np.uint8), bitorder="little")[:364])
            new = matcher.forced + rng.choice(allowed, steps - len(matcher.forced)).tolist()
            ids, outcome = ids + new, matcher.advance(new)
        assert outcome == "stop"
        assert not tokenizer.special_ids & set(ids)
        assert fits(b"".join(map(tokenizer.token_bytes, ids)).decode(), **grammar)


def test_neighbours_in_a_batch_do_not_matter(lm):
    requests = [Request("the", seed=seed, **grammar) for seed, grammar in enumerate([{}, *GRAMMARS[::4], {}])]
    options = dict(temperature=1, max_new_tokens=24)
    together = lm.generate(requests, **options)
    assert [one.tokens for one in together] == [lm.generate(one, **options).tokens for one in requests]
    assert [one.text for one in together] == ["".join(lm.stream(one, **options)) for one in requests]


def test_forced_tokens_share_a_launch(lm, monkeypatch):
    plans, launch, text = [], Executor.launch, "0123456789" * 4
    monkeypatch.setattr(Executor, "launch", lambda *given, **more: plans.append(given[2]) or launch(*given, **more))
    completion = lm.generate("the", choices=[text], max_new_tokens=50)
    assert (completion.text, completion.finish_reason) == (text, "stop")
    assert len(plans) <= len(completion.tokens) / 3
    assert max(completion.logprobs) < -1  # They are the model's own, and not 0 as after the mask.


def test_the_finish_reason_says_whether_the_output_is_whole(lm):
    def ending(**options):
        completion = lm.generate("the", **options)
        return completion.text, completion.finish_reason

    (five,) = lm.tokenizer.encode("5")
    assert ending(choices=["123456"], max_new_tokens=3) == ("123", "length")
    assert ending(choices=["123456"], max_new_tokens=6) == ("123456", "stop")
    assert ending(regex="12+", logit_bias={0: 99}) == ("12", "eos")
    assert ending(regex="12+", logit_bias={0: 99}, min_new_tokens=4) == ("1222", "eos")
    assert ending(choices=["123456"], suppress_tokens=[five]) == ("1234", "banned")
    assert ending(choices=["123456"], eos_token_id=five) == ("1234", "banned")
    assert ending(regex="")[0] == ""


def test_a_chat_with_no_template_may_have_line_breaks_under_a_grammar(lm):
    assert lm.chat([{"role": "user", "content": "a"}], choices=["a\nb"]).text == "a\nb"


def test_a_grammar_that_fails_midway_fails_alone(lm):
    heavy = Request("the", regex="a(" + "|".join(f"[a-z]*{letter}.{{40}}" for letter in "abcdefghij") + "){50}")
    with pytest.MonkeyPatch.context() as patch:
        limits = pytest.importorskip("llguidance").LLParserLimits
        patch.setattr("llguidance.LLParserLimits", functools.partial(limits, max_lexer_states=300))
        results = dict(
            lm.generate_as_completed([heavy, "the"], max_new_tokens=100, temperature=1, seed=0, eos_token_id=())
        )
    assert "too complex" in str(results[0])
    assert len(results[1].tokens) == 100


def test_thousands_of_choices(lm):
    labels = [f"label {number}" for number in range(3000)]
    assert lm.generate("the", choices=labels).text in labels


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(regex="(a"), "regex cannot be compiled"),
        (dict(regex=r"(a)\1"), "regex cannot be compiled"),
        (dict(regex="a" * 100_001), "more than 100,000 characters"),
        (dict(regex=re.compile("a")), "regex must be a string"),
        (dict(regex="\ud800"), "regex cannot be compiled"),
        (dict(json_schema="{}"), "json_schema must be a dict"),
        (dict(json_schema={"const": float("nan")}), "only what JSON can"),
        (dict(json_schema={"type": "array", "uniqueItems": True}), "cannot be compiled.*uniqueItems"),
        (dict(json_schema={"type": "integer", "minimum": 2, "maximum": 1}), "cannot be compiled.*minimum"),
        (dict(json_schema={"$ref": "#/nowhere"}), "cannot be compiled"),
        (dict(json_schema=functools.reduce(lambda inner, _: {"items": inner}, range(500), {})), "cannot be compiled"),
        (dict(choices="yes"), "choices must be a list"),
        (dict(choices=[]), "choices must be a list"),
        (dict(choices=["a"], regex="a"), "only one of"),
        (dict(choices=["a"], num_beams=2), "cannot be combined with num_beams"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_are_named(lm, options, message):
    with pytest.raises(ValueError, match=message):
        lm.generate("the", **options)
