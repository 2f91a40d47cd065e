"""Prompts with completions, and chats: their ids, their masks and their rows."""

import json

import jax
import numpy as np
import pytest

import gpt2_jax
from gpt2_jax import training
from gpt2_jax.engine.request import encode_chat
from gpt2_jax.tokenization import byte_tokenizer
from gpt2_jax.training import corpus
from gpt2_jax.training.batches import Batches
from gpt2_jax.training.config import TrainingConfig
from gpt2_jax.training.step import summed_loss
from tests.checkpoints import read_json
from tests.conftest import GOLDEN
from tests.training.conftest import small_lm

ROLES = ["system", "user", "assistant", "user", "assistant", "user"]
CHAT = [{"role": role, "content": text} for role, text in zip(ROLES, ["s", "q", "r<e>", "p", "t", "u"], strict=True)]
TURNS = "{% for m in messages %}{{ m.role[0] }}: CONTENT END{% endfor %}{% if add_generation_prompt %}a: {% endif %}"


def lm_with(template=None, merges=()):
    vocab = {bytes([byte]): byte for byte in range(256)} | {a + b: 260 + at for at, (a, b) in enumerate(merges)}
    tokenizer = byte_tokenizer(vocab, merges, {"<eos>": 256, "<e>": 257})
    tokenizer.chat_template = template
    return gpt2_jax.LanguageModel(small_lm(n_positions=64, bos_token_id=256, eos_token_id=256).model, tokenizer)


def spelled(lm, records):
    """Each example's text, with what the loss counts in brackets."""
    examples = training.tokenize(lm, records)
    texts = (
        "".join(f"[{lm.tokenizer.decode([id])}]" if counts else lm.tokenizer.decode([id]) for id, counts, _ in example)
        for example in np.split(examples, np.flatnonzero(examples["source"] >= 0)[1:])
    )
    return [text.replace("][", "") for text in texts]


def examples_of(sizes):
    """Example n is the id n + 1, that many times."""
    arrays = [
        np.array([(n + 1, at > 0, -1 if at else n) for at in range(size)], corpus.EXAMPLE)
        for n, size in enumerate(sizes)
    ]
    return np.concatenate(arrays)


@pytest.mark.parametrize("name", ["csv-data", "json-array", "llmc-shard", "messages-data", "prompt-completion"])
def test_the_reports_files_give_their_ids_and_loss(name, tmp_path):
    expected = read_json((folder := GOLDEN / "reports" / name) / "expected.json")
    lm = gpt2_jax.load(folder, dtype="float32")
    found = corpus.tokenize_files(lm, [folder / expected["data"]] * 2, corpus.Fields(), tmp_path)
    assert (found["token"] if found.dtype.names else found).tolist() == expected["corpus_ids"] * 2
    if "completion_only_loss" in expected:  # Several examples share a row, and must not see one another.
        batches = Batches(TrainingConfig(batch_size=64, sequence_length=48), 0, found, found)
        (batch,) = batches.validation_batches()
        loss = jax.jit(summed_loss)(lm.model, batch) / batch.total_weight()
        assert batch.segment_ids.max() > 1 and abs(loss - expected["completion_only_loss"]) < 1e-4


def test_a_completion_is_encoded_apart_from_its_prompt_and_ends_in_one_eos():
    lm = lm_with(merges=[(b"a", b"b")])
    pairs = [{"prompt": prompt, "completion": completion} for prompt, completion in [("a", "b"), ("", "ab<eos>")]]
    assert spelled(lm, pairs) == ["a[b<eos>]", "<eos>[ab<eos>]"]
    assert training.tokenize(lm, pairs)["token"].tolist() == [97, 98, 256, 256, 260, 256]


@pytest.mark.parametrize(
    ("content", "end", "expected"),
    [
        ("{{ m.content }}", "<e>|", ["s: s<e>|u: q<e>|a: [r<e><e>]|u: p<e>|a: [t<e>]"]),
        ("{{ m.content }}", "|", ["s: s|u: q|a: [r<e>|<eos>]", "s: s|u: q|a: r<e>|u: p|a: [t|<eos>]"]),
        (
            "{{ m.content if loop.last else m.content.lstrip('r') }}",
            "<e>",
            ["s: s<e>u: q<e>a: [r<e><e>]", "s: s<e>u: q<e>a: <e><e>u: p<e>a: [t<e>]"],
        ),
    ],
    ids=["a token ends a turn", "none does", "earlier turns are rewritten"],
)
@pytest.mark.parametrize("merges", [(), [(b" ", b"t")]], ids=["", "the reply would merge with the prompt"])
def test_each_reply_counts_and_follows_the_ids_that_generation_sees(content, end, expected, merges):
    lm = lm_with(TURNS.replace("CONTENT END", content + end), merges)
    if not (merges and end == "|"):
        assert spelled(lm, [{"messages": CHAT}]) == expected
    examples = training.tokenize(lm, [{"messages": CHAT}])
    last = examples[np.flatnonzero(examples["source"] >= 0)[-1] :]
    prompt = encode_chat(lm.tokenizer, CHAT[:4])
    assert last["token"][: len(prompt) + 1].tolist() == [*prompt, ord("t")]
    assert last["loss_mask"][len(prompt) - 1 : len(prompt) + 1].tolist() == [False, True]


def test_with_no_template_a_chat_is_the_transcript_and_some_replies_may_be_left_uncounted():
    lm, before = lm_with(), "s\nUser: q\nAssistant:"
    assert spelled(lm, [{"messages": CHAT}]) == [before + "[r<e>\n]User: p\nAssistant:[t\n]"]
    unweighted = {"messages": [*CHAT[:2], CHAT[2] | {"weight": 0}, *CHAT[3:]]}
    split = {"prompt": CHAT[:4], "completion": CHAT[4:]}
    assert spelled(lm, [unweighted, split]) == [before + "r<e>\nUser: p\nAssistant:[t\n]"] * 2


def test_tables_and_json_give_the_examples_that_python_does(tmp_path):
    lm, pair, chat = lm_with(), {"prompt": "a", "completion": "b"}, {"messages": CHAT[1:3]}
    cell = json.dumps(CHAT[1:3]).replace('"', '""')
    for name, content, fields, records in [
        ("a.tsv", "id\tPrompt\tCompletion\n1\ta\tb", (), [pair]),
        ("a.csv", f'id,messages\n1,"{cell}"', (), [chat]),
        ("a.json", json.dumps([{"q": "a", "completion": "b"}]), (None, "q"), [pair]),
        ("a.txt", json.dumps({"turns": CHAT[1:3]}), ("turns",), [chat]),
        ("a.jsonl", f"{json.dumps(pair)}\n{json.dumps(chat | {'prompt': 'x'})}", (), [pair, chat]),
    ]:
        (tmp_path / name).write_text(content)
        found = corpus.tokenize_files(lm, [tmp_path / name], corpus.Fields(*fields), tmp_path / "cache")
        assert found[["token", "loss_mask"]].tolist() == training.tokenize(lm, records)[["token", "loss_mask"]].tolist()


def test_an_epoch_has_each_example_once_and_whole_and_validation_has_the_last_ones():
    sizes = np.random.default_rng(0).integers(2, 18, 100)
    batches = Batches(TrainingConfig(batch_size=1, sequence_length=16), 0, examples_of(sizes), None)

    def seen(rows):
        for tokens, (length,), segments, mask in rows:
            for segment in np.unique(segments):
                inside = (segments[0] == segment) & (np.arange(17) < length)
                (id,) = set(tokens[0, inside])
                assert mask[0, inside].tolist() == [False] + [True] * (sizes[id - 1] - 1)
                yield id

    assert len(batches.training) < 80
    assert sorted(seen(map(batches.batch, range(len(batches.training))))) == list(range(1, 96))
    assert sorted(seen(batches.validation_batches())) == list(range(96, 101))


def test_examples_that_are_left_out_are_counted_and_named():
    config = TrainingConfig(batch_size=4, sequence_length=4)
    with pytest.warns(training.LeftOutWarning) as caught:
        batches = Batches(config, 0, examples_of([5, 6, 1, 9, 3]), None)
    empty, long = (str(warning.message) for warning in caught)
    assert empty.startswith("1 of 5 examples have nothing to learn from, the first at index 2")
    assert long.startswith("2 of 5 examples do not fit a row of 4 tokens, the first at index 1") and " to 8 " in long
    assert set(batches.batch(0).tokens.flat) == {0, 1, 5}


def test_forty_short_pairs_train_with_the_defaults(lm):
    pairs, records = [{"prompt": f"the {n}", "completion": " sat"} for n in range(40)], []
    gpt2_jax.finetune(lm, pairs, on_metrics=records.append, progress=False)
    first, last = (record["validation_loss"] for record in records if "validation_loss" in record)
    assert last < first and records[-1]["step"] < 200
