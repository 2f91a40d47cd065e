"""The tokenizer's endpoints. OpenAI has none, so these have the form that lm-eval expects, which is vLLM's."""

from pydantic import Field

from gpt2_jax.server.protocol import Object
from gpt2_jax.server.replies import Json
from gpt2_jax.tokenization import Tokenizer, checked_prompt


class Tokenize(Object):
    model: str | None = None
    prompt: str
    add_special_tokens: bool = True

    def answer(self, tokenizer: Tokenizer) -> Json:
        ids = (tokenizer.encode_prompt if self.add_special_tokens else tokenizer.encode)(checked_prompt(self.prompt))
        return {"tokens": ids, "count": len(ids)}


class Detokenize(Object):
    model: str | None = None
    tokens: list[int] = Field(fail_fast=True)

    def answer(self, tokenizer: Tokenizer) -> Json:
        return {"prompt": tokenizer.decode(self.tokens)}


def describe(tokenizer: Tokenizer) -> Json:
    ids = {"bos_token": tokenizer.bos_token_id, "eos_token": tokenizer.eos_token_id}
    spellings = {role: None if id is None else tokenizer.decode([id]) for role, id in ids.items()}
    return spellings | {"chat_template": tokenizer.chat_template}
