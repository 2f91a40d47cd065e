import pytest

from tests.models import tiny_model

# Compiling is most of these tests' time, so the models have one layer, and calls share their shapes.
SMALL = dict(n_layer=1, n_embd=32, tie_word_embeddings=False)


@pytest.fixture(scope="session")
def model():
    """So few tokens that they repeat, which gives every rule work to do."""
    return tiny_model(vocab_size=16, n_positions=32, **SMALL)
