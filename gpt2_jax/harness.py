"""A model for lm-evaluation-harness, which the `eval` extra installs. docs/evaluating.md shows how to run it.

Importing this registers it as "gpt2-jax". It cuts and encodes texts as the harness's `hf` model does.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from lm_eval.__main__ import cli_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from gpt2_jax.checks import check_integer
from gpt2_jax.engine.request import Request
from gpt2_jax.language_model import LanguageModel, load
from gpt2_jax.models import Model, not_finite
from gpt2_jax.scoring import encode_example, score_examples
from gpt2_jax.scoring.windows import batch_tokens

type Pair = tuple[list[int], list[int]]  # the ids of a context, and of its continuation


@register_model("gpt2-jax")
class HarnessModel(TemplateLM):
    """`pretrained` is a LanguageModel, or what `load` takes, with any of its options.

    Args:
      max_length: the most tokens that the model reads at once. None is its context length.
      batch_size, device: the harness passes these to every model. Here JAX and the engine choose them.
    """

    def __init__(
        self,
        pretrained: str | LanguageModel = "openai-community/gpt2",
        max_length: int | None = None,
        batch_size: object = None,
        device: object = None,
        **loading: Any,
    ) -> None:
        super().__init__()
        if isinstance(pretrained, LanguageModel) and loading:
            raise ValueError(f"{min(loading)} is for loading a model: pass it to gpt2_jax.load")
        self.lm = pretrained if isinstance(pretrained, LanguageModel) else load(pretrained, **loading)
        self.tokenizer, self._context = self.lm.tokenizer, self.lm.config.max_position_embeddings
        self.max_length = (
            self._context if max_length is None else check_integer("max_length", max_length, 1, self._context)
        )

    @property
    def eot_token_id(self) -> int:
        return self.lm.config.eos_token_ids[0] if self.tokenizer.eos_token_id is None else self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        """The harness keeps its cache of prompts under this."""
        return self.tokenizer.fingerprint

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self.tokenizer.encode(string) if add_special_tokens is False else self.tokenizer.encode_prompt(string)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        text = self.tokenizer.apply_chat_template(chat_history, add_generation_prompt=add_generation_prompt)
        if add_generation_prompt:
            return text
        last = chat_history[-1]["content"].strip()  # The harness has begun the reply, so its turn stays open.
        return text[: text.rindex(last) + len(last)]

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        scores = self._score([(context, continuation) for _, context, continuation in requests])
        for (texts, *_ids), score in zip(requests, scores, strict=True):
            self.cache_hook.add_partial("loglikelihood", texts, score)
        return scores

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        ids = (self.tok_encode(request.args[0]) for request in requests)
        windows = [list(get_rolling_token_windows(one, self.prefix_token_id, self.max_length, 1)) for one in ids]
        scores = iter(self._score([make_disjoint_window(window) for own in windows for window in own]))
        totals = [math.fsum(next(scores)[0] for _ in own) for own in windows]
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        prompts = [self._request(*request.args) for request in requests]
        seed = np.random.randint(2**31)  # The harness seeds NumPy.
        completions = self.lm.generate_iter(prompts, seed=seed, progress=False if disable_tqdm else None)
        texts = []
        for request, prompt, completion in zip(requests, prompts, completions, strict=True):
            assert not isinstance(completion, list)
            text = self.tokenizer.decode(id for id in completion.tokens if id not in self.tokenizer.special_ids)
            texts.append(postprocess_generated_text(text, prompt.options["stop_strings"], None))
            self.cache_hook.add_partial("generate_until", request.args, texts[-1])
        return texts

    def _request(self, context: str, given: dict[str, Any]) -> Request:
        options = dict(normalize_gen_kwargs(given))
        new, stops = options.pop("max_gen_toks"), [*options.pop("until"), self.tokenizer.decode([self.eot_token_id])]
        if new >= self.max_length:
            raise ValueError(f"max_gen_toks={new} leaves no room for a prompt in {self.max_length} tokens: lower it")
        ids = self.tok_encode(context)[new - self.max_length :]
        return Request(ids, max_new_tokens=new, stop_strings=list(filter(None, stops)), **options)

    def _score(self, pairs: list[Pair]) -> list[tuple[float, bool]]:
        """Each continuation's log-probability, and whether it is the greedy one.

        The last token is predicted but never read, so a pair may be one longer than the context.
        """
        if (longest := max((len(ids) for _, ids in pairs), default=0)) > self.max_length:
            raise ValueError(f"a continuation of {longest} tokens is past max_length={self.max_length}")
        pairs = [(context[len(ids) - self.max_length - 1 :], ids) for context, ids in pairs]
        is_full = [len(context) + len(ids) > self._context for context, ids in pairs]
        full = self._score_full(itertools.compress(pairs, is_full))
        model, shorter = self.lm.model, (pair for pair, full in zip(pairs, is_full, strict=True) if not full)
        examples = (encode_example(model, self.tokenizer, ids, context, bos=False) for context, ids in shorter)
        scores: Iterator[Any] = score_examples(model, self.tokenizer, examples)
        others = ((math.fsum(score.logprobs), score.is_greedy) for score in scores)
        return [next(full if one else others) for one in is_full]

    def _score_full(self, pairs: Iterator[Pair]) -> Iterator[tuple[float, bool]]:
        rows = max(batch_tokens() // self._context, 1)
        for batch in itertools.batched(pairs, rows):
            tokens = np.resize([context + ids for context, ids in batch], (rows, self._context + 1))
            found = jax.device_get(_score_all_but_the_first(self.lm.model, tokens))
            for (context, _), logprobs, is_greedy in zip(batch, *found, strict=False):
                if not math.isfinite(total := math.fsum(logprobs[len(context) - 1 :])):
                    raise not_finite(self.lm.model)
                yield total, bool(is_greedy[len(context) - 1 :].all())


@jax.jit
def _score_all_but_the_first(model: Model, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`score_tokens`, for rows that are one longer than the context."""
    return model.token_logprobs(model.hidden_states(tokens[:, :-1], None), tokens[:, 1:])


if __name__ == "__main__":
    cli_evaluate()
