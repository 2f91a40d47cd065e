"""Text to ids and back, chat templates, and the files that describe both."""

from gpt2_jax.tokenization.chat_template import Message, check_messages
from gpt2_jax.tokenization.folder import TOKENIZER_FILES, files_to_save, has_tokenizer, read_tokenizer
from gpt2_jax.tokenization.tokenizer import MAX_PROMPT_CHARACTERS, Tokenizer, byte_tokenizer, checked_prompt

__all__ = [
    "MAX_PROMPT_CHARACTERS",
    "TOKENIZER_FILES",
    "Message",
    "Tokenizer",
    "byte_tokenizer",
    "check_messages",
    "checked_prompt",
    "files_to_save",
    "has_tokenizer",
    "read_tokenizer",
]
