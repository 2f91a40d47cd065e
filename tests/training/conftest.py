import jax
import numpy as np
import pytest

import gpt2_jax
from gpt2_jax.tokenization import read_tokenizer
from tests.checkpoints import SINGLE
from tests.models import tiny_model

DOCUMENTS = [f"the {animal} sat on the mat" for animal in ("cat", "dog", "hen", "fox", "owl")] * 12
OPTIONS = dict(steps=12, batch_size=8, sequence_length=16, learning_rate=3e-2, dropout=0.1, checkpoint_every=4)


def small_lm(family="gpt2", **options):
    """Compiling is most of these tests' time, so it has one layer. Four devices do not divide its MLP."""
    sizes = dict(vocab_size=290, n_positions=32, n_embd=32, n_layer=1)
    sizes["n_inner" if family == "gpt2" else "intermediate_size"] = 50
    return gpt2_jax.LanguageModel(tiny_model(family, **sizes | options), read_tokenizer(SINGLE))


def assert_same_weights(got, want, atol=0.0):
    """Leaves out the padding of the vocabulary, which is not saved, and the attention's biases when `atol` is given.

    The keys' bias has no effect, so its gradient is rounding error alone, which Adam scales up to whole steps.
    """
    for (path, a), b in zip(jax.tree.leaves_with_path(got.model), jax.tree.leaves(want.model), strict=True):
        if not (atol and a.ndim == 1 and "c_attn" in jax.tree_util.keystr(path)):
            np.testing.assert_allclose(np.asarray(a)[:290], np.asarray(b)[:290], rtol=0, atol=atol, err_msg=str(path))


@pytest.fixture(scope="session")
def lm():
    return small_lm()
