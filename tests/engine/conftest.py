import string

import pytest

from gpt2_jax import LanguageModel
from gpt2_jax.tokenization import byte_tokenizer
from tests.generation.conftest import SMALL
from tests.models import tiny_model


@pytest.fixture(scope="session")
def lm():
    """A Llama. Its tokens are letters, words and halves of characters, and its embedding has two rows too many."""
    pairs = "a,b|ab,c| ,a| ,ab|n,o| ,no|no,t|s,t|st,o|sto,p"
    merges = [tuple(pair.encode().split(b",")) for pair in pairs.split("|")]
    halves = [b"\xf0\x9f", b"\x99\x82", b"\x82\xf0\x9f\x99", b"\xc3", b"\xa9", b"\xa9x\xc3"]
    tokens = [*(letter.encode() for letter in string.ascii_lowercase + "AU: .\n"), *map(b"".join, merges), *halves]
    tokenizer = byte_tokenizer({token: id for id, token in enumerate(tokens, 1)}, merges, {"<|end|>": 0})
    return LanguageModel(tiny_model("llama", vocab_size=tokenizer.vocab_size + 2, n_positions=64, **SMALL), tokenizer)
