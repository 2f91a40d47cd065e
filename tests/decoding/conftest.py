import contextlib
import string

import jax
import pytest

from gpt2_jax import LanguageModel
from gpt2_jax.decoding import loop, stream
from gpt2_jax.tokenizer import AddedToken, Tokenizer
from tests.models import tiny_model

# Compiling is most of these tests' time, so the models have one layer, and calls share their shapes.
SMALL = dict(n_layer=1, n_embd=32, tie_word_embeddings=False)


@pytest.fixture(scope="session")
def model():
    """So few tokens that they repeat, which gives every rule work to do."""
    return tiny_model(vocab_size=16, n_positions=32, **SMALL)


@pytest.fixture(scope="session")
def lm():
    """Its tokens are letters, words and halves of characters, and its embedding has two rows too many."""
    merges = [b"ab", b"abc", b" a", b" ab", b"no", b" no", b"not", b"st", b"sto", b"stop"]
    halves = [b"\xf0\x9f", b"\x99\x82", b"\x82\xf0\x9f\x99", b"\xc3", b"\xa9", b"\xa9x\xc3"]
    tokens = [*(letter.encode() for letter in string.ascii_lowercase + "AU: .\n"), *merges, *halves]
    tokenizer = Tokenizer({token: id for id, token in enumerate(tokens, 1)}, merges, [AddedToken(0, "<|end|>", True)])
    return LanguageModel(tiny_model(vocab_size=tokenizer.vocab_size + 2, n_positions=64, **SMALL), tokenizer)


@pytest.fixture(params=[1, 3], ids="{}-at-a-time".format)
def steps_at_a_time(request, monkeypatch):
    """Streams in chunks of one step, as on a CPU, and of several, as on a GPU."""
    monkeypatch.setitem(stream.STEPS_PER_CHUNK, loop.platform(), request.param)


@pytest.fixture
def compilations():
    """A context manager that gives the list of programs compiled inside it."""

    @contextlib.contextmanager
    def count():
        names = []

        def listen(event, duration, **details):
            if event == "/jax/core/compile/backend_compile_duration":
                names.append(details.get("fun_name"))

        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            yield names
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)

    return count
