"""From a prompt and its completion, or from a chat, to ids and the mask of those that the loss counts.

What the model reads before a reply is encoded alone, as generation does. Encoding the joined text could merge a
prompt's last token with the reply's first, and so train on ids that generation never sees.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gpt2_jax.engine.request import encode_chat
from gpt2_jax.language_model import LanguageModel
from gpt2_jax.models.inputs import check_ids
from gpt2_jax.tokenization import Message, check_messages, checked_prompt

# Examples lie end to end in one array. `source` is -1, but an example's first token has its record's line or index.
EXAMPLE = np.dtype([("token", "<u4"), ("loss_mask", "?"), ("source", "<i4")])

type Masked = tuple[list[int], list[bool]]


def is_examples(tokens: np.ndarray) -> bool:
    return tokens.dtype == EXAMPLE


class ExampleEncoder:
    """`eos` ends a completion. A record with nothing to learn from gives an example of one token."""

    def __init__(self, lm: LanguageModel, eos: int | None) -> None:
        self._config, self._tokenizer, self._eos = lm.config, lm.tokenizer, [] if eos is None else [eos]
        self._end_of_turn = lm.tokenizer.end_of_turn_ids or self._eos

    def encode(self, record: Mapping[str, Any], source: int) -> list[np.ndarray]:
        match record:
            case {"prompt": str(prompt), "completion": str(completion)}:
                found = list(self._pair(prompt, completion))
            case {"prompt": list(prompt), "completion": list(completion)}:
                found = list(self._chat([*prompt, *completion], first=len(prompt)))
            case {"messages": messages}:
                found = list(self._chat(messages, first=0))
            case _:
                kinds = {name: type(value).__name__ for name, value in record.items()}
                raise ValueError(f"expected 'text', 'messages', or the strings 'prompt' and 'completion', got {kinds}")
        return [self._as_array(*example, source) for example in found or [([0], [False])]]

    def _as_array(self, ids: list[int], mask: list[bool], source: int) -> np.ndarray:
        example = np.empty(len(ids), EXAMPLE)
        example["token"], example["loss_mask"], example["source"] = ids, mask, -1
        example["source"][0] = source
        check_ids(self._config, example["token"])
        return example

    def _pair(self, prompt: str, completion: str) -> Iterator[Masked]:
        if not completion.strip():
            return
        if not (ids := self._tokenizer.encode_prompt(checked_prompt(prompt)) if prompt else []):
            if self._config.bos_token_id is None:
                raise ValueError("the prompt is empty, and this model has no BOS token to start from: give it text")
            ids = [self._config.bos_token_id]
        reply = self._tokenizer.encode(checked_prompt(completion, "the completion"), continuation=bool(prompt))
        reply += self._eos if reply[-1:] != self._eos else []
        yield ids + reply, [False] * len(ids) + [True] * len(reply)

    def _chat(self, messages: Sequence[Message], first: int) -> Iterator[Masked]:
        """One example, unless the template rewrites earlier turns, as by dropping their reasoning: then one a reply."""
        messages = check_messages(messages, self._tokenizer.chat_template or "")
        ids: list[int] = []
        mask: list[bool] = []
        for turn, message in list(enumerate(messages))[max(first, 1) :]:
            if message["role"] != "assistant" or message.get("weight") == 0 or not message["content"].strip():
                continue
            prompt = encode_chat(self._tokenizer, messages[:turn])
            if prompt[: len(ids)] != ids:
                yield ids, mask
                mask = []
            ids = prompt + self._reply(messages[: turn + 1], prompt)
            mask += [False] * (len(prompt) - len(mask)) + [True] * (len(ids) - len(prompt))
            if len(ids) > self._config.max_position_embeddings + 1:
                break  # No row can hold it, and each further turn would encode all of it again.
        if ids:
            yield ids, mask

    def _reply(self, messages: Sequence[Message], prompt: list[int]) -> list[int]:
        """The ids that should follow `prompt`, up to the one at which `lm.chat` stops."""
        tokenizer, content = self._tokenizer, messages[-1]["content"]
        if tokenizer.chat_template is None:  # A transcript, in which a reply ends with its line.
            return tokenizer.encode(content + "\n", special=False, continuation=True)
        whole = tokenizer.encode_chat(messages, add_generation_prompt=False)
        if whole[: len(prompt)] == prompt:
            reply = whole[len(prompt) :]
        else:
            reply = tokenizer.encode(content, special=False, continuation=True)
        ends = {*self._end_of_turn, *self._eos}
        last = next((at for at, id in enumerate(reply) if id in ends), None)
        return [*reply, *self._end_of_turn[-1:]] if last is None else reply[: last + 1]
