import pytest

from gpt2_jax.chat import Chat
from gpt2_jax.cli import terminal
from tests.cli.conftest import TINY, Terminal

CHAT = ("chat", *TINY, "--max-new-tokens", 4)


@pytest.fixture(scope="module")
def replies(lm):
    chat = Chat(lm, max_new_tokens=4)
    return [terminal.visible("".join(chat.reply(message))) + "\n" for message in ("the", "dog")]


def test_a_pipe_gets_a_line_for_each_message(cli, replies):
    assert cli(*CHAT, stdin=b"the\r\n\r\ndog") == (0, "".join(replies), "")


def test_a_system_message_begins_the_conversation(cli, lm, replies):
    expected = terminal.visible("".join(Chat(lm, system="the", max_new_tokens=4).reply("the"))) + "\n"
    assert cli(*CHAT, "--system", "the", stdin=b"the").out == expected != replies[0]


def test_a_typed_message_that_is_too_long_loses_nothing(cli, replies):
    result = cli(*CHAT, stdin=Terminal(f"the\n{'x' * 60}\ndog\n"))
    assert (result.status, result.out) == (0, "".join(replies))
    assert "past the context" in result.err


def test_ctrl_c_ends_the_reply_and_not_the_chat(cli, monkeypatch):
    written = []

    def interrupt_the_first(text):
        written.append(text)
        if len(written) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(terminal, "write", interrupt_the_first)
    assert cli(*CHAT, stdin=Terminal("the\ndog\n")).status == 0
    assert (written.count("\n"), written[-1]) == (1, "\n")
