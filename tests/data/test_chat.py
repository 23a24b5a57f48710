import json

import pytest

from mpt.data.records.conversations import read_conversation
from mpt.data.records.kinds import BadRecord
from mpt.data.text.chat import ChatTemplate
from tests.support.chat_templates import TEMPLATES, byte_tokenizer

pytest.importorskip("transformers")

TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}]
CALL = '<call>tide {"port": "Brest"}</call>'


def user(content, **more):
    return {"role": "user", "content": content, **more}


def answer(content, **more):
    return {"role": "assistant", "content": content, **more}


def calling(arguments, content=None):
    return answer(
        content, tool_calls=[{"type": "function", "function": {"name": "tide", "arguments": arguments}}]
    )


def rendered(template, messages, answers_only=True, **record):
    chat = ChatTemplate(byte_tokenizer(TEMPLATES.get(template, template)))
    return chat.render(read_conversation(messages, record), answers_only)


def learnt(result):
    return [result.text[start:end] for start, end in result.counted]


@pytest.mark.parametrize(
    ("family", "first", "last"),
    [
        ("qwen2", "<b>a<end>", "a<end>"),
        ("llama3", "<b>a<end>", "a<end>"),
        ("qwen3", "<b>a<end>", "<think></think>a<end>"),
        ("gemma", "<b>a<end>", "a<end>"),
        ("mistral", " <b>a<eos>", " a<eos>"),
        ("phi", "<b>a<end>", "a<end>"),
        ("deepseek", "<b>a<eos>", "a<eos>"),
        ("gpt-oss", ":<b>a<end>", ":a<return>"),
    ],
)
def test_every_answer_counts_up_to_its_stop_token_and_nothing_else_does(family, first, last):
    messages = [{"role": "system", "content": "a"}, user("<b>a"), answer("<b>a"), user("a?"), answer("a")]
    result = rendered(family, messages)
    assert result.text == byte_tokenizer(TEMPLATES[family]).apply_chat_template(messages, tokenize=False)
    assert learnt(result) == [first, last]
    assert len(result.remarks) == (family == "deepseek")


@pytest.mark.parametrize("arguments", [{"port": "Brest"}, '{"port":"Brest"}'])
@pytest.mark.parametrize(
    ("family", "call"),
    [
        ("qwen2", f"{CALL}<end>"),
        ("llama3", f"{CALL}<end>"),
        ("qwen3", f"{CALL}<end>"),
        ("mistral", f" {CALL}<eos>"),
        ("deepseek", f"{CALL}<eos>"),
        ("gpt-oss", f" to={CALL}<wait>"),
    ],
)
def test_a_tool_call_counts_and_its_result_does_not(family, call, arguments):
    result = {"role": "tool", "content": "5.1"}
    messages = [user("Tide?"), calling(arguments), result, answer("High."), user("Sure?"), answer("Yes.")]
    spans = learnt(rendered(family, messages, tools=TOOLS))
    assert spans[0] == call
    assert [("High." in span, "5.1" in span) for span in spans[1:]] == [(True, False), (False, False)]


@pytest.mark.parametrize("tools", [TOOLS, json.dumps(TOOLS)])
def test_tools_reach_the_template(tools):
    messages = [user("Tide?"), calling({"port": "Brest"}, "")]
    wanted = byte_tokenizer(TEMPLATES["qwen2"]).apply_chat_template(messages, tools=TOOLS, tokenize=False)
    assert rendered("qwen2", messages, tools=tools).text == wanted


def test_openais_older_function_fields_are_read_as_tools():
    old = answer(None, function_call={"name": "tide", "arguments": '{"port": "Brest"}'})
    result = rendered("qwen2", [user("Tide?"), old], functions=[TOOLS[0]["function"]])
    assert result == rendered("qwen2", [user("Tide?"), calling({"port": "Brest"})], tools=TOOLS)


def test_sharegpts_turns_for_a_call_and_its_result_are_read_as_tools():
    call = {"role": "function_call", "content": '{"name": "tide", "arguments": {"port": "Brest"}}'}
    result = rendered("qwen2", [user("Tide?"), call, {"role": "observation", "content": "5"}])
    assert result == rendered(
        "qwen2", [user("Tide?"), calling({"port": "Brest"}), {"role": "tool", "content": "5"}]
    )


def test_a_turn_of_weight_zero_is_context():
    messages = [user("2+2?"), answer("Nine.", weight=0), user("Sure?"), answer("Four.", weight=1)]
    assert learnt(rendered("qwen2", messages)) == ["Four.<end>"]
    assert "weight 0" in rendered("qwen2", messages, answers_only=False).remarks[0]


def test_reasoning_counts_where_the_template_writes_it():
    messages = [user("2+2?"), answer("Four.", reasoning_content="Add.")]
    assert learnt(rendered("qwen3", messages)) == ["<think>Add.</think>Four.<end>"]
    messages = [user("2+2?"), answer("Four.", thinking="Add.")]
    assert learnt(rendered("gpt-oss", messages)) == [":Add.<end><turn>assistant:Four.<return>"]


def test_what_a_records_template_arguments_add_to_the_prompt_does_not_count():
    result = rendered(
        "qwen3", [user("2+2?"), answer("Four.")], chat_template_kwargs={"enable_thinking": False}
    )
    assert learnt(result) == ["Four.<end>"]


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([answer("Hello."), user("Hi"), answer("Yes?")], ["Hello.<end>", "<think></think>Yes?<end>"]),
        ([user("Hi"), answer("One."), answer("Two."), user("Bye")], ["One.<end>", "Two.<end>"]),
        ([user(""), answer(""), user(""), answer("a<end>b"), user("")], ["<end>", "a<end>b<end>"]),
        ([user("a"), answer("b"), user("<result>c</result>"), answer("d"), user("e")], ["b<end>", "d<end>"]),
        (
            [user([{"type": "text", "text": "a"}]), answer("b", tool_calls=[], name=None), user("c")],
            ["b<end>"],
        ),
    ],
)
def test_unusual_conversations(messages, expected):
    result = rendered("qwen3", messages)
    assert (learnt(result), result.remarks) == (expected, [])


@pytest.mark.parametrize(
    ("family", "messages", "record", "remark"),
    [
        ("phi", [user("a"), answer("b")], {"tools": TOOLS}, '"tools" that the chat template leaves out'),
        ("phi", [user("a"), answer("b")], {"documents": [{"text": "c"}]}, '"documents" that'),
        ("phi", [user("a"), calling({}, "b")], {}, "a tool call that"),
        ("phi", [user("a"), {"role": "tool", "content": "b"}, answer("c")], {}, "words of the role tool"),
        ("llama3", [user("a"), calling({}, "Let me look.")], {}, "words of the role assistant"),
        ("qwen3", [user("a"), answer("<think>b</think>c"), user("d"), answer("e")], {}, "an earlier turn"),
        ("qwen2", [user("a"), answer("b", reasoning_content="c")], {}, "have reasoning that"),
        ("qwen2", [user("a", name="Ann"), answer("b")], {}, 'a "name" that'),
        ("qwen2", [user("a"), answer("b", train=False)], {}, 'the field "train"'),
        ("qwen2", [{"role": "narrator", "content": "a"}, answer("b")], {}, 'unknown role "narrator"'),
        ("deepseek", [user("a"), answer("b")], {}, r"without '<think>\n'"),
    ],
)
def test_what_a_template_drops_is_reported(family, messages, record, remark):
    [only] = rendered(family, messages, **record).remarks
    assert remark in only


def test_a_call_that_the_template_drops_does_not_teach_an_empty_answer():
    messages = [user("Tide?"), calling({}), {"role": "tool", "content": "5.1"}, answer("High.")]
    assert learnt(rendered("phi", messages)) == ["High.<end>"]


@pytest.mark.parametrize(("ending", "counted"), [("</turn>\n", "b</turn>"), ("\n\n", "b\n\n"), ("", "b")])
def test_a_template_that_ends_answers_without_a_token_is_reported(ending, counted):
    turns = "{% for m in messages %}{{ m.role }}: {{ m.content }}" + ending + "{% endfor %}"
    template = turns + "{{ 'assistant: ' if add_generation_prompt }}"
    result = rendered(template, [user("a"), answer("b"), user("c"), answer("b")])
    assert learnt(result) == [counted, counted]
    assert ("'</turn>', which is no single" if ending.strip() else "nothing teaches") in result.remarks[0]


@pytest.mark.parametrize(
    ("family", "stops"),
    [("qwen3", ["<end>"]), ("phi", ["<end>"]), ("mistral", ["<eos>"]), ("gpt-oss", ["<return>", "<wait>"])],
)
def test_stop_tokens(family, stops):
    assert list(ChatTemplate(byte_tokenizer(TEMPLATES[family])).format.stop_tokens) == stops


@pytest.mark.parametrize(
    ("message", "error"),
    [
        ({"role": "assistent", "content": "b"}, 'message 2 has the role "assistent". Write "assistant"'),
        ({"role": "usr", "content": "b"}, 'Write "user"'),
        ({"role": "gpt", "content": "b"}, 'Write "assistant"'),
        (answer(None), 'message 2 needs a "role" and a "content"'),
        (answer(4), "must be a string, not 4"),
        (answer([{"type": "image_url"}]), 'a part of type "image_url"'),
        (answer("b", weight=0.5), '"weight" of message 2 is 0.5'),
        (calling('{"port": '), '"arguments" of tide in message 2 must be valid JSON'),
        (answer("", tool_calls=[{"function": {}}]), 'needs a "function" with a "name"'),
    ],
)
def test_bad_messages_are_refused(message, error):
    with pytest.raises(BadRecord, match=error):
        read_conversation([user("a"), message], {})


def test_a_header_does_not_count_where_the_last_question_is_written_differently():
    turns = "{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}"
    turns += "{{ ' /now' if m.role == 'user' and loop.last }}"
    template = turns + "<end>{% endfor %}{{ '<turn>assistant:' if add_generation_prompt }}"
    assert learnt(rendered(template, [user("a"), answer("b"), user("c"), answer("d")])) == [
        "b<end>",
        "d<end>",
    ]


def test_a_conversation_of_too_many_turns_is_refused():
    with pytest.raises(BadRecord, match="it has 20,000 turns, and the limit is 2,000"):
        rendered("qwen2", [user("q"), answer("a")] * 10_000)
