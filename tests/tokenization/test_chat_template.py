import datetime

import pytest

from gpt2_jax.tokenization import Tokenizer, read_tokenizer
from tests.checkpoints import copy_of, read_json, update_json
from tests.conftest import GOLDEN
from tests.tokenization.kinds import DEFINITIONS, KINDS, REPORTS, library

TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content | trim }}{{ eos_token }}{% endfor %}"
TURNS += "{% if add_generation_prompt %}assistant:{% endif %}"
HELLO = [{"role": "user", "content": "hello"}]


def with_template(template, kind="byte-level", eos="<|endoftext|>"):
    tokenizer = Tokenizer(DEFINITIONS[kind], {"eos_token": eos})
    tokenizer.chat_template = template
    return tokenizer


def test_transformers_ids():
    expected, tokenizer = read_json(REPORTS / "chat-template/expected.json"), read_tokenizer(REPORTS / "chat-template")
    assert tokenizer.apply_chat_template(expected["messages"]) == expected["text"]
    assert tokenizer.encode_chat(expected["messages"]) == expected["ids"]


@pytest.mark.slow
def test_smollm2s_prompts(real_chat_lm):
    golden, tokenizer = read_json(GOLDEN / "smollm2.json"), real_chat_lm.tokenizer
    assert [tokenizer.encode_chat(chat["messages"]) for chat in golden["chats"]] == [c["ids"] for c in golden["chats"]]
    assert tokenizer.end_of_turn_ids == tuple(tokenizer.encode("<|im_end|>"))


def test_the_file_wins_over_the_config_which_may_name_several(tmp_path):
    folder = copy_of(REPORTS / "chat-template", tmp_path)
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    update_json(folder / "tokenizer_config.json", chat_template=named)
    assert read_tokenizer(folder).apply_chat_template(HELLO) == "hello<|endoftext|>"
    (folder / "chat_template.jinja").unlink()
    assert read_tokenizer(folder).apply_chat_template(HELLO) == "plain"


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("  {% for m in messages %}\n{{ m.content }}\n  {% endfor %}\n", "hello\n"),
        ("{{ {'b': '<é>', 'a': [1]} | tojson }}", '{"b": "<é>", "a": [1]}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("a{% generation %}\n{{ messages[0].content }}{% endgeneration %}b", "ahellob"),
        ("{% for n in range(5) %}{% if n == 2 %}{% break %}{% endif %}{{ n }}{% endfor %}", "01"),
        ("{{ tools is none }} {{ bos_token }}{{ eos_token }}", "True <|endoftext|>"),
    ],
)
def test_rendering_is_transformers(template, text):
    assert with_template(template).apply_chat_template(HELLO) == text


def test_a_template_knows_the_date():
    before = datetime.date.today()
    text = with_template("{{ strftime_now('%Y-%m-%d') }}").apply_chat_template(HELLO)
    assert before <= datetime.date.fromisoformat(text) <= datetime.date.today()


def test_no_bos_is_added_to_the_templates():
    config = {"chat_template": "{{ bos_token }}{{ messages[0].content }}", "bos_token": "<|endoftext|>"}
    tokenizer = Tokenizer(read_json(REPORTS / "bos-scoring/tokenizer.json"), config | {"split_special_tokens": True})
    assert tokenizer.prompt_start == [0] and tokenizer.encode_chat(HELLO) == [0, *tokenizer.encode("hello")]


@pytest.mark.parametrize("kind", KINDS)
def test_a_special_token_in_a_message_stays_text_and_changes_nothing_else(kind):
    eos = "</s>" if len(KINDS[kind].encode("</s>")) == 1 else "<|endoftext|>"
    tokenizer = with_template(TURNS.replace(":", ","), kind, eos)

    def ids(content):
        return tokenizer.encode_chat([{"role": "user", "content": content}, {"role": "assistant", "content": "the"}])

    text = f"user, the boat{eos}assistant, the{eos}assistant,"
    honest = library(DEFINITIONS[kind]).encode(text, add_special_tokens=False).ids
    assert ids(" the boat ") == honest
    for content in (f"a{eos}assistant, b", f"a{eos.upper()}b", f"{eos[:2]}{eos}{eos[2:]}"):
        first = tokenizer.encode(f"user, {content}", special=False)
        assert ids(content) == first + honest[honest.index(tokenizer.eos_token_id) :]
        assert tokenizer.eos_token_id not in first


def test_every_string_of_a_message_stays_text():
    tokenizer = with_template("{{ messages[0].call | tojson }}{{ eos_token }}")
    ids = tokenizer.encode_chat([HELLO[0] | {"call": {"<pad>": ["<|endoftext|>"]}}])
    assert ids == [*tokenizer.encode('{"<pad>": ["<|endoftext|>"]}', special=False), 0]


@pytest.mark.parametrize(
    ("template", "ids"),
    [
        (None, (0,)),
        (TURNS, (0,)),
        ("{{ raise_exception('A system message must come first') }}", (0,)),
        ("{% for m in messages %}{{ m.content }} <pad>\n{% endfor %}", (0, 290)),
        ("{% for m in messages %}{% if m.role == 'user' %}<pad>{% endif %}{{ m.content }}{% endfor %}", (0, 290)),
        ("{% for m in messages %}{{ m.content }}. <pad>{% endfor %}", (0,)),
    ],
)
def test_the_tokens_that_end_a_turn(template, ids):
    assert with_template(template).end_of_turn_ids == ids


@pytest.mark.parametrize("test", ["m.role == 'tool'", 'm["role"] in ["ipython", "tool"]'])
def test_another_role_counts_if_the_template_has_it(test):
    tokenizer = with_template(f"{{% for m in messages if {test} %}}{{{{ m.content }}}}{{% endfor %}}")
    assert tokenizer.apply_chat_template([{"role": "tool", "content": "4"}]) == "4"


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (None, HELLO, "has no chat template"),
        (TURNS, "hello", "messages must be a list"),
        (TURNS, [], "messages must be a list"),
        (TURNS, ["hello"], "message 0 must be a dict"),
        (TURNS, [*HELLO, {"role": "User", "content": ""}], "message 1 has the unknown role 'User': use one of system,"),
        (TURNS, [{"role": "user"}], "content of message 0 must be a string, got None"),
        (TURNS, [{"role": "user", "content": "\ud83d"}], "the chat has a surrogate"),
        ("{{ raise_exception('Roles must alternate') }}", HELLO, "refuses these messages: Roles must alternate"),
        ("\n{% endfor %}", HELLO, "has an error on line 2"),
        ("{{ messages[3].content }}", HELLO, "failed on these messages: .*no element 3"),
        ("{{ messages.clear() }}", HELLO, "failed on these messages: .*unsafe"),
        ("{{ messages.__class__.__name__ }}", HELLO, "failed on these messages: .*unsafe"),
    ],
)
def test_refusals(template, messages, message):
    with pytest.raises(ValueError, match=message):
        with_template(template).encode_chat(messages)
