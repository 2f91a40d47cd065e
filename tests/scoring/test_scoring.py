import itertools
import math
import tracemalloc

import jax
import numpy as np
import pytest
import scipy.stats

import gpt2_jax
from gpt2_jax.models import parameters, with_parameters
from gpt2_jax.scoring import encode_example, perplexity, score, score_examples, score_tokens, windows
from gpt2_jax.tokenization import byte_tokenizer, pieces
from tests import changes
from tests.checkpoints import read_json
from tests.conftest import GOLDEN
from tests.models import TINY, tiny_model
from tests.parity.rule import KERNELS, needs_attention

SIZE = TINY["n_positions"]
TEXT = "".join(map(chr, np.random.default_rng(0).integers(1, 128, 300)))
BYTES = byte_tokenizer()


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@jax.jit
def all_logprobs(model, tokens):
    return jax.nn.log_softmax(model(tokens[None])[0])


def oracle(model, text):
    """The logprob of each character but the first, from the full logits."""
    ids = BYTES.encode(text)
    return np.asarray(all_logprobs(model, np.pad(ids, (0, SIZE - len(ids)))))[np.arange(len(ids) - 1), ids[1:]]


def test_real_weights_give_the_logprobs_of_transformers(real_lm, golden):
    for case in golden["logits"]:
        if case["model"] == "openai-community/gpt2" and len(case["ids"]) in (23, 1024):
            logprobs, _ = score_tokens(real_lm.model, [case["ids"]])
            np.testing.assert_allclose(logprobs[0], case["token_logprobs"], atol=1e-3)


def test_lists_come_back_in_order_and_no_context_is_bos(model):
    texts = [TEXT[i : i + length] for i, length in enumerate([3, 70, 0, 1, 20, 90] * 3)]
    contexts = ["", "ab", "c"] * 6
    for got, text, context in zip(score(model, BYTES, texts, context=contexts), texts, contexts, strict=True):
        before = context or "\0"
        assert got.tokens == BYTES.encode(text)
        np.testing.assert_allclose(got.logprobs, oracle(model, before + text)[len(before) - 1 :], atol=1e-4)


def test_is_greedy_needs_every_token_to_be_the_likeliest(model):
    ids = [1, 2]
    for _ in range(3):
        ids.append(int(all_logprobs(model, np.pad(ids, (0, SIZE - len(ids))))[len(ids) - 1].argmax()))
    letters = byte_tokenizer({b"a": 200}, special={f"<{id}>": id for id in range(200)})
    context, *texts = map(letters.decode, [ids[:2], ids[2:], [*ids[2:4], ids[4] ^ 1]])
    assert [got.is_greedy for got in score(model, letters, texts, context=context)] == [True, False]
    assert (empty := score(model, BYTES, "")).is_greedy and empty.logprobs == empty.words() == []


def test_entropies_ranks_and_the_likeliest_tokens_are_those_of_the_full_logits(model):
    got = score(model, BYTES, TEXT[10:30], context=TEXT[:10], top_logprobs=3)
    rows = np.asarray(all_logprobs(model, np.array(BYTES.encode(TEXT[:SIZE]))))[9:29]
    np.testing.assert_allclose(got.entropies, scipy.stats.entropy(np.exp(rows), axis=1), atol=1e-4)
    assert got.ranks == [list(np.argsort(-row)).index(id) + 1 for row, id in zip(rows, got.tokens, strict=True)]
    for row, top in zip(rows, got.top_logprobs, strict=True):
        assert list(top) == list(np.argsort(-row)[:3])
        np.testing.assert_allclose(list(top.values()), row[list(top)], atol=1e-4)


def test_ids_arrays_and_iterables_give_what_text_gives(model):
    one = score(model, BYTES, "cd", context="ab")
    assert (one.text, one.offsets, one.top_logprobs) == ("cd", [(0, 1), (1, 2)], None)
    for ids in ([99, 100], (99, 100), np.array([99, 100]), jax.device_put(np.array([99, 100]))):
        assert score(model, BYTES, ids, context=[97, 98]) == one
    for many in (np.array([[99, 100]]), np.array(["cd"]), iter(["cd"]), {1: [99, 100]}.values()):
        assert score(model, BYTES, many, context="ab") == [one]
    assert score(model, BYTES, [99, 100], context=[]) == score(model, BYTES, "cd")
    assert score(model, BYTES, []) == []


def test_a_bad_text_from_an_iterator_fails_alone(model):
    bad, good = score(model, BYTES, iter(["\ud83d", "cd"]))
    assert isinstance(bad, ValueError) and "index 0" in str(bad) and good == score(model, BYTES, "cd")


def test_bos_can_be_forced_or_left_out(model):
    forced, none = score(model, BYTES, "cd", context="ab", bos=True), score(model, BYTES, "abcd", bos=False)
    np.testing.assert_allclose(forced.logprobs, oracle(model, "\0abcd")[2:], atol=1e-4)
    assert forced == score(model, BYTES, "cd", context="\0ab", bos=True)
    np.testing.assert_allclose(none.logprobs, [0, *oracle(model, "abcd")], atol=1e-4)
    assert (none.ranks[0], none.entropies[0], len(none.ranks)) == (0, 0, 4)
    assert score(model, BYTES, "a", bos=False).logprobs == [0]


@pytest.mark.parametrize(
    "family", ["gpt2", pytest.param("llama", marks=pytest.mark.slow), pytest.param("changed", marks=pytest.mark.slow)]
)
def test_a_context_that_texts_share_is_read_once_and_changes_no_score(model, family, monkeypatch):
    if family == "llama":
        model = tiny_model("llama", window=20, cache_dtype="int4")
    elif family == "changed":
        model = gpt2_jax.with_hooks(tiny_model(), {"h.0": lambda x, positions: x + positions[..., None] % 3 * x})
        changes.add_lora(model, np.random.default_rng(0))
    contexts = [TEXT[:60], TEXT[100:140], TEXT[:60], "a", TEXT[100:140], TEXT[:60]]
    texts = [TEXT[200 + index :][:length] for index, length in enumerate([3, 1, 9, 4, 12, 5])]
    read, original = [], windows.read_prefixes
    monkeypatch.setattr(windows, "read_prefixes", lambda *given: read.extend(given[2]) or original(*given))
    for got, text, context in zip(score(model, BYTES, texts, context=contexts), texts, contexts, strict=True):
        np.testing.assert_allclose(got.logprobs, oracle(model, context + text)[len(context) - 1 :], atol=1e-4)
    assert read == [59, 39]


def test_a_stream_of_examples_is_read_a_few_batches_ahead(model):
    taken = itertools.count()
    examples = (encode_example(model, BYTES, TEXT[next(taken) % 200 :][:90]) for _ in itertools.count())
    for got, start in zip(score_examples(model, BYTES, examples), range(100), strict=False):
        assert got.text == TEXT[start:][:90]
    assert next(taken) <= 100 + 8 * windows.batch_tokens() // 90 + 1


@pytest.mark.slow
def test_a_mesh_changes_no_score(model):
    texts, mesh = [TEXT[:3], TEXT[5:9], TEXT[9:11]], jax.make_mesh((len(jax.devices()),), ("data",))
    for got, text in zip(score(model, BYTES, texts, context=TEXT[:40], mesh=mesh), texts, strict=True):
        np.testing.assert_allclose(got.logprobs, oracle(model, TEXT[:40] + text)[39:], atol=1e-4)
    assert perplexity(model, BYTES, texts, mesh=mesh) == pytest.approx(perplexity(model, BYTES, texts), rel=1e-4)


@pytest.mark.slow
def test_a_temperature_divides_the_logits_and_has_a_gradient():
    model, tokens = tiny_model(n_layer=1, n_embd=32), np.array([BYTES.encode(TEXT[:8])])

    def plain(model, temperature):
        return jax.nn.log_softmax(model(tokens)[0] / temperature)[np.arange(7), tokens[0, 1:]].sum()

    def ours(model, temperature):
        return score_tokens(model, tokens, temperature=temperature)[0].sum()

    got, expected = (jax.jit(jax.value_and_grad(function, (0, 1)))(model, 0.7) for function in (ours, plain))
    jax.tree.map(lambda one, other: np.testing.assert_allclose(one, other, atol=1e-4, rtol=1e-3), got, expected)


def test_a_long_context_keeps_its_end_and_a_long_text_slides(model):
    got = score(model, BYTES, TEXT[-5:], context=TEXT[:-5])
    np.testing.assert_allclose(got.logprobs, oracle(model, TEXT[-SIZE:])[-5:], atol=1e-4)
    whole = "\0" + TEXT[:150]
    expected = [*oracle(model, whole[:96]), *oracle(model, whole[48:144])[-48:], *oracle(model, whole[-96:])[-7:]]
    np.testing.assert_allclose(score(model, BYTES, whole[1:]).logprobs, expected, atol=1e-4)


@pytest.mark.parametrize(("length", "stride"), [(2, None), (193, None), (300, None), (300, 40), (100, 1)])
def test_perplexity_scores_each_token_in_the_first_window_that_holds_it(model, length, stride):
    text, seen = TEXT[:length], {}
    for start in range(0, length - 1, stride or SIZE):
        for position, logprob in enumerate(oracle(model, text[start : start + SIZE]), start + 1):
            seen.setdefault(position, float(logprob))
    expected = math.exp(-sum(seen.values()) / len(seen))
    assert perplexity(model, BYTES, text, stride=stride) == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_perplexity_of_parts_is_that_of_the_whole_in_memory_that_does_not_grow(model, monkeypatch):
    whole = perplexity(model, BYTES, TEXT * 10, stride=40)
    monkeypatch.setattr(pieces, "CHARACTERS_AT_ONCE", 500)
    monkeypatch.setattr(pieces, "OVERLAP", 64)
    assert perplexity(model, BYTES, iter(TEXT * 10), stride=40) == whole

    def peak_bytes(count):
        tracemalloc.start()
        try:
            perplexity(model, BYTES, (TEXT for _ in range(count)))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(100) < 2 * peak_bytes(10)


@pytest.mark.parametrize("report", ["bos-scoring", "prefix-space-scoring"])
def test_the_context_gets_the_bos_and_the_text_no_prefix_space(report):
    lm, expected = (
        gpt2_jax.load(GOLDEN / "reports" / report, dtype="float32"),
        read_json(GOLDEN / "reports" / report / "expected.json"),
    )
    got = lm.score(expected["continuation"], context=expected["text"])
    assert lm.tokenizer.decode(got.tokens) == expected["continuation"]
    np.testing.assert_allclose(got.logprobs, expected["continuation_logprobs"], atol=1e-3)
    if "perplexity" in expected:
        for text in (expected["text"], "<|endoftext|>" + expected["text"]):
            assert lm.perplexity(text) == pytest.approx(expected["perplexity"], rel=1e-3)
    else:  # With no context, the text starts a document, which has the space.
        assert lm.score(expected["text"]).tokens == expected["ids"]


def test_a_list_of_texts_has_transformers_perplexities():
    lm = gpt2_jax.load(GOLDEN / "reports/api-habits", dtype="float32")
    expected = read_json(GOLDEN / "reports/api-habits/expected.json")
    assert lm.perplexity(expected["texts"]) == pytest.approx(expected["perplexities"], rel=1e-3)


def test_the_tokenizers_own_bos_comes_before_the_configs(model):
    tokenizer = byte_tokenizer({b"a": 97, b"b": 98}, special={"<s>": 5})
    np.testing.assert_allclose(score(model, tokenizer, "ab").logprobs, oracle(model, "\x05ab"), atol=1e-4)


def with_last_norm_scaled(model, scale):
    values = parameters(model)
    return with_parameters(model, values | {"ln_f.weight": values["ln_f.weight"] * scale})


@pytest.mark.parametrize("function", [score, perplexity])
@pytest.mark.parametrize("scale", [math.nan, math.inf])
def test_scores_that_are_not_finite_name_the_weight(model, function, scale):
    with pytest.raises(FloatingPointError, match=r"ln_f\.weight"):
        function(with_last_norm_scaled(model, scale), BYTES, "ab")


def test_a_perplexity_too_large_for_a_float_is_infinite(model):
    assert perplexity(with_last_norm_scaled(model, 1e4), BYTES, TEXT[:10]) == math.inf


@needs_attention
def test_kernels_agree_with_the_reference_and_padding_is_neutral():
    tokens, lengths = np.array([BYTES.encode(TEXT[:20])] * 2), np.array([20, 7])
    tokens[1, 7:] = -5
    (got, is_greedy), (expected, _) = (
        score_tokens(tiny_model(dtype="float16", backend=backend, n_layer=1), tokens, lengths)
        for backend in (KERNELS, "reference")
    )
    np.testing.assert_allclose(got, expected, atol=2e-2)
    assert not got[1, 6:].any() and is_greedy[1, 6:].all()


@pytest.mark.slow
@needs_attention
def test_kernels_agree_with_the_reference_after_a_shared_context():
    got, expected = (
        score(tiny_model(dtype="float16", backend=backend, n_layer=1), BYTES, ["abc", "de"], context=TEXT[:40])
        for backend in (KERNELS, "reference")
    )
    for one, other in zip(got, expected, strict=True):
        np.testing.assert_allclose(one.logprobs + one.entropies, other.logprobs + other.entropies, atol=2e-2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: perplexity(m, BYTES, "a"), "at least 2 tokens, got 1"),
        (lambda m: perplexity(m, BYTES, "abc", stride=97), "stride must be .* 96, got 97"),
        (lambda m: perplexity(m, BYTES, ["ab", "c"]), "at least 2 tokens, got 1 at index 1"),
        (lambda m: perplexity(m, BYTES, {"ab"}), "text must be .* got set"),
        (lambda m: score(m, BYTES, "a", top_logprobs=201), "top_logprobs must be .* 200"),
        (lambda m: score(m, BYTES, "a", bos="yes"), "bos must be True, False or None"),
        (lambda m: score(m, BYTES, [1.5]), "a text must be a string or a list of token ids"),
        (lambda m: score(m, BYTES, [1], context=[2**32]), "token id 4294967296 is outside"),
        (lambda m: score_tokens(m, [[1, 2]], temperature=0), "temperature must be one number above 0"),
        (lambda m: score(m, BYTES, {"text": "a"}), "text must be a string or a list of strings, got dict"),
        (lambda m: score(m, BYTES, b"a"), "text must be .* got bytes"),
        (lambda m: score(m, BYTES, "a", context={"b"}), "context must be .* got set"),
        (lambda m: score(m, BYTES, ["a", "b"], context=["c"]), "2 texts and 1 contexts"),
        (lambda m: score(m, BYTES, ["a", None]), "at index 1: a text must be a string"),
        (lambda m: score(m, BYTES, "\u0200"), "token id 200 is outside"),
        (lambda m: perplexity(m, BYTES, "\u0200"), "token id 200 is outside"),
        (lambda m: score(tiny_model(bos_token_id=None), BYTES, "a"), "no BOS token"),
    ],
)
def test_bad_input_is_named(model, call, message):
    with pytest.raises(ValueError, match=message):
        call(model)
