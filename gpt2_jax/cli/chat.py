"""gpt2-jax chat"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from gpt2_jax.cli import reading, terminal
from gpt2_jax.cli.options import DECODING, ENGINE, LOADING, Options, with_flags
from gpt2_jax.data.text import STDIN


@with_flags(loading=LOADING | ENGINE, options=DECODING)
def chat(
    *,
    system: Annotated[str | None, typer.Option(help="A system message, to begin the conversation with.")] = None,
    loading: Options,
    options: Options,
) -> None:
    """Hold a conversation, a line a turn."""
    typed = sys.stdin.isatty()
    messages = _typed_messages() if typed else [line for _, line in reading.read_prompts(STDIN, None)]

    from gpt2_jax.chat import Chat
    from gpt2_jax.cli import models

    conversation = Chat(models.load(loading), system=system, **options)
    for message in messages:
        try:
            for piece in conversation.reply(message):
                terminal.write(piece)
            terminal.write("\n")
        except (KeyboardInterrupt, ValueError) as error:
            if not typed:
                raise
            terminal.note(f"error: {error}" if isinstance(error, ValueError) else "")


def _typed_messages() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (importing it gives `input` its editing keys and history)

    terminal.note("Ctrl-C ends a reply, and Ctrl-D the chat.")
    while True:
        try:
            if sys.stdout.isatty():
                message = input("> ")
            else:
                print("> ", end="", file=sys.stderr, flush=True)
                message = input()
        except KeyboardInterrupt:  # It may have been meant for a reply that had just ended.
            terminal.note("\nCtrl-D ends the chat.")
        except EOFError:
            terminal.note("")
            return
        else:
            if message.strip():
                yield message
