import numpy as np

from gpt2_jax import training
from gpt2_jax.training import corpus
from gpt2_jax.training.data import Data
from gpt2_jax.training.recipe import Recipe


def data_of(tokens, validation=None, **options):
    return Data(Recipe(**dict(batch_size=3, sequence_length=4, validation_fraction=0) | options), 0, tokens, validation)


def targets(batches):
    return [id for batch in batches for row, length in zip(*batch[:2], strict=True) for id in row[1:length].tolist()]


def test_each_document_ends_in_one_eos_and_blank_ones_are_dropped(lm, tmp_path):
    documents = ["the cat", "", " \n", "a<|endoftext|>", iter(["one\n", "two"])]
    expected = lm.tokenizer.encode("the cat<|endoftext|>a<|endoftext|>one\ntwo<|endoftext|>")
    tokens = training.tokenize(lm, iter(documents), file=tmp_path / "ids.bin")
    assert isinstance(tokens, np.memmap) and tokens.tolist() == expected
    assert [path.name for path in tmp_path.iterdir()] == ["ids.bin"]


def test_a_long_text_in_pieces_has_the_ids_of_the_whole(lm, monkeypatch):
    monkeypatch.setattr(corpus, "CHARACTERS_AT_ONCE", 3)
    text = "the theme's  the\n\n the \n🙂<|endoftext|> there\nthe" * 3
    assert len(list(corpus._pieces(iter(text)))) > 10
    assert training.tokenize(lm, [iter(text)]).tolist() == [*lm.tokenizer.encode(text), 0]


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
