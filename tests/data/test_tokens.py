import io

import numpy as np
import pytest

from gpt2_jax.data.tokens import read_tokens, token_dtype, write_tokens


def ids_below(vocab_size):
    return np.random.default_rng(0).integers(vocab_size, size=1000)


def as_npy(ids):
    np.save(file := io.BytesIO(), ids)
    return file.getvalue()


@pytest.mark.parametrize("vocab_size", [2, 65, 256, 50257, 2**16, 151936])
def test_ids_of_any_vocabulary_come_back_and_other_files_stay(tmp_path, vocab_size):
    ids, path = ids_below(vocab_size), tmp_path / "a.bin"
    (users := tmp_path / "a.bin.partial-0").write_text("mine")
    write_tokens(path, np.split(ids, 4), token_dtype(vocab_size))
    assert read_tokens(path, vocab_size).tolist() == ids.tolist()
    assert set(tmp_path.iterdir()) == {path, users}


@pytest.mark.parametrize(
    ("vocab_size", "content", "likely"),
    [
        (50257, ids_below(50257).astype("<i4").tobytes(), "int32 ids"),
        (50257, ids_below(50257).astype("<i8").tobytes(), "int64 ids"),
        (151936, ids_below(151936).astype("<i8").tobytes(), "int64 ids"),
        (151936, ids_below(50257).astype("<u2").tobytes(), "uint16 ids"),
        (50257, "Café au lait.\r\n\t".encode() * 9, "plain text"),
        (151936, b"To be, or not to be" * 8, "plain text"),
        (50257, as_npy(ids_below(50257).astype("<u2")), "a file from numpy.save"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_other_contents_are_refused_with_their_likely_type(tmp_path, vocab_size, content, likely):
    (path := tmp_path / "a.bin").write_bytes(content)
    with pytest.raises(ValueError, match=f"should hold {token_dtype(vocab_size)} ids, but looks like {likely}"):
        read_tokens(path, vocab_size)


@pytest.mark.parametrize(("magic", "version", "dtype"), [(20240520, 1, "<u2"), (20240801, 7, "<u4")])
def test_an_llmc_shard_says_its_own_type_and_length(tmp_path, magic, version, dtype):
    def shard(*header):
        return np.pad(np.array(header, "<i4"), (0, 253)).tobytes() + np.arange(5, dtype=dtype).tobytes()

    (path := tmp_path / "a.bin").write_bytes(shard(magic, version, 5))
    assert read_tokens(path, 290).tolist() == [0, 1, 2, 3, 4]
    for header, message in ((magic, version, 6), "its llm.c header calls for"), ((magic, 2, 5), "unknown version"):
        path.write_bytes(shard(*header))
        with pytest.raises(ValueError, match=message):
            read_tokens(path, 290)
