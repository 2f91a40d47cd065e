import numpy as np
import pytest

import gpt2_jax
from gpt2_jax import training
from gpt2_jax.tokenization import read_tokenizer
from gpt2_jax.training import corpus
from gpt2_jax.training.batches import Batches
from gpt2_jax.training.config import TrainingConfig
from tests.checkpoints import SINGLE
from tests.training.conftest import small_lm


def data_of(tokens, validation=None, **options):
    config = TrainingConfig(**dict(batch_size=3, sequence_length=4, validation_fraction=0) | options)
    return Batches(config, 0, tokens, validation)


def targets(batches):
    return [id for batch in batches for row, length in zip(*batch[:2], strict=True) for id in row[1:length].tolist()]


def test_each_document_ends_in_one_eos_and_blank_ones_are_dropped(lm, tmp_path):
    documents = ["the cat", "", " \n", "a<|endoftext|>", iter(["one\n", "two"])]
    expected = lm.tokenizer.encode("the cat<|endoftext|>a<|endoftext|>one\ntwo<|endoftext|>")
    tokens = training.tokenize(lm, iter(documents), file=tmp_path / "ids.bin")
    assert isinstance(tokens, np.memmap) and tokens.tolist() == expected
    assert [path.name for path in tmp_path.iterdir()] == ["ids.bin"]


@pytest.mark.parametrize("stated", [100, 50256, None])
def test_documents_end_in_the_tokenizers_eos_where_the_configs_is_an_ordinary_word(stated):
    lm = small_lm(eos_token_id=stated)
    assert training.tokenize(lm, ["a", "b"]).tolist() == lm.tokenizer.encode("a<|endoftext|>b<|endoftext|>")


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_files_give_their_documents_ids_however_they_were_saved(lm, tmp_path, ending):
    (text := tmp_path / "a.txt").write_text("\nthe\n\ncat\n\n", encoding="utf-8-sig", newline=ending)
    records = '{"text": "the\\nend", "id": 1}\n\n{"text": ""}\n{"text": "🙂"}'
    (lines := tmp_path / "b.JSONL").write_text(records, encoding="utf-8-sig", newline=ending)
    tokens = corpus.tokenize_files(lm, [text, lines], corpus.Fields(), tmp_path / "cache")
    assert lm.tokenizer.decode(tokens.tolist()) == "the\n\ncat<|endoftext|>the\nend<|endoftext|>🙂<|endoftext|>"


def test_the_spelling_of_eos_parts_plain_text_and_is_text_in_json_lines(lm, tmp_path):
    document = "the<|endoftext|>cat"
    (text := tmp_path / "a.txt").write_text(document)
    (lines := tmp_path / "a.jsonl").write_text(f'{{"text": "{document}"}}')
    split = gpt2_jax.LanguageModel(lm.model, read_tokenizer(SINGLE, split_special_tokens=True))
    for model, path, special in [(lm, text, True), (split, text, False), (lm, lines, False)]:
        tokens = corpus.tokenize_files(model, [path], corpus.Fields(), tmp_path / "cache")
        assert tokens.tolist() == [*lm.tokenizer.encode(document, special=special), 0]


def test_a_file_is_tokenized_once_until_it_changes_and_ids_are_mapped(lm, tmp_path, monkeypatch):
    def read(path):
        return corpus.tokenize_files(lm, [path], corpus.Fields(), tmp_path / "cache")

    (text := tmp_path / "a.txt").write_text("the cat")
    first = read(text).tolist()
    with monkeypatch.context() as patch:
        patch.delattr(corpus, "write_tokens")
        assert read(text).tolist() == first
    text.write_text("the other cat" * 9)
    second = read(text).tolist()
    assert second != first
    (kept,) = (tmp_path / "cache").iterdir()
    np.save(tmp_path / "ids.npy", second)
    for path in (kept, tmp_path / "ids.npy"):
        assert isinstance(read(path), np.memmap) and read(path).tolist() == second


def test_an_epoch_predicts_each_token_once_in_an_order_that_the_seed_gives():
    data = data_of(np.arange(35))  # Nine rows, the last of them short.
    first, second = (targets(map(data.batch, steps)) for steps in (range(3), range(3, 6)))
    assert sorted(first) == sorted(second) == list(range(1, 35))
    assert sorted(first) != first != second
    assert targets([data_of(np.arange(35)).batch(4)]) == targets([data.batch(4)])
    assert targets(map(data_of(np.arange(35), seed=1).batch, range(3))) != first


def test_validation_is_the_end_of_the_corpus_and_is_never_trained_on():
    data = data_of(np.arange(100), validation_fraction=0.3)
    assert max(targets(map(data.batch, range(12)))) == 69
    assert targets(data.validation_batches()) == list(range(71, 100))
    (batch,) = data_of(np.arange(100), np.arange(37), validation_batches=1).validation_batches()
    assert batch.tokens[:, 0].tolist() == [0, 12, 24]


def test_eos_begins_a_segment():
    batch = data_of(np.array([5, 6, 0, 7, 0]), batch_size=1, separate_documents=True).batch(0)
    assert batch.segment_ids.tolist() == [[0, 0, 1, 1, 2]]
