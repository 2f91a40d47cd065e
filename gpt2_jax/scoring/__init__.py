"""How likely the model finds a given text: token by token, word by word, or as perplexity."""

from gpt2_jax.scoring.arrays import score_tokens
from gpt2_jax.scoring.results import Score, Word
from gpt2_jax.scoring.texts import Example, ScoreOptions, Text, Texts, encode_example, perplexity, score, score_examples

__all__ = [
    "Example",
    "Score",
    "ScoreOptions",
    "Text",
    "Texts",
    "Word",
    "encode_example",
    "perplexity",
    "score",
    "score_examples",
    "score_tokens",
]
