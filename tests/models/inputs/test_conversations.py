"""Conversations reach the model as transformers' own `apply_chat_template` would give them."""

import json

import pytest
import transformers

import numstab_core as ns
from numstab_core.models.inputs.data_files import Medium, read_data
from numstab_core.models.inputs.processors import Processors
from numstab_core.models.inputs.prompt import InputOptions
from numstab_core.models.inputs.text_inputs import TextStyle, text_inputs
from tests.models.tiny import FOR_TEXT, lines, saved

PLAIN = "{% for m in messages %}{{ m.role }} {{ m.content }} {{ sep_token }} {% endfor %}"
WITH_TOOLS = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    + PLAIN.replace(
        "{{ sep", "{% for c in m.tool_calls %}{{ c.function.name }} {{ c.function.arguments.city }}{% endfor %} {{ sep"
    )
    + "{% if add_generation_prompt %}assistant{% endif %}"
)
CHAT = [
    {"role": "system", "content": "be brief"},
    {"role": "user", "content": "hi"},
    {"role": "assistant", "content": "yo"},
]
SHARE_GPT = [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "yo"}]
CALL = {"name": "weather", "arguments": {"city": "oslo"}}
TOOL = {"name": "weather", "parameters": {}}
WITH_CALL = [
    CHAT[1],
    {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]},
    {"role": "tool", "content": "rain"},
]


@pytest.fixture
def folder(tmp_path):
    saved(tmp_path / "model", transformers.LlamaForCausalLM, **FOR_TEXT)
    return tmp_path / "model"


def inputs_from(rows, folder, template):
    (folder / "chat_template.jinja").write_text(template)
    data = read_data(lines(folder.parent / "a.jsonl", map(json.dumps, rows)), Medium.TEXT, "It")
    processors = Processors(transformers.AutoConfig.from_pretrained(folder), folder, "It")
    return text_inputs(processors, TextStyle(continues=True), InputOptions(), data)


def tokens_of(folder, messages, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages, return_dict=True, **options)["input_ids"]


def test_the_usual_layouts_give_the_same_tokens(folder):
    rows = [
        {"messages": CHAT, "source": "chats"},
        CHAT,
        {"conversations": SHARE_GPT, "system": "be brief", "source": "chats"},
        {"conversation": json.dumps(CHAT)},
        {"prompt": CHAT[:2], "completion": CHAT[2:]},
        {"prompt": CHAT[:2], "completion": "yo"},
        {"conversations": SHARE_GPT[:1], "chosen": SHARE_GPT[1], "system": "be brief"},
        {"question": "hi", "response": "yo", "system_prompt": "be brief"},
        {"messages": repr(CHAT)},
        {"prompt": "hi", "chosen": CHAT, "rejected": CHAT[:2]},
        {"messages": [{"role": m["role"], "content": [{"type": "text", "text": m["content"]}]} for m in CHAT]},
    ]
    found = [batch["input_ids"][0].tolist() for batch in inputs_from(rows, folder, PLAIN).batches]
    assert found == [tokens_of(folder, CHAT)] * len(rows)


def test_tools_and_their_calls_reach_the_template_or_the_result_says_that_it_drops_them(folder):
    as_openai = {"id": "1", "function": CALL | {"arguments": json.dumps(CALL["arguments"])}}
    as_share_gpt = [
        SHARE_GPT[0],
        {"from": "function_call", "value": json.dumps(CALL)},
        {"from": "observation", "value": "rain"},
    ]
    tools = [{"type": "function", "function": TOOL}]
    rows = [
        {
            "messages": [CHAT[1], {"role": "assistant", "content": None, "tool_calls": [as_openai]}, WITH_CALL[2]],
            "tools": tools,
        },
        {"conversations": as_share_gpt, "tools": json.dumps([TOOL])},
    ]
    inputs = inputs_from(rows, folder, WITH_TOOLS)
    expected = tokens_of(folder, WITH_CALL, tools=tools, add_generation_prompt=True)
    assert [batch["input_ids"][0].tolist() for batch in inputs.batches] == [expected] * 2
    assert "leaves out" not in inputs.note
    assert "leaves out the tools or tool calls of 2 conversations" in inputs_from(rows, folder, PLAIN).note


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for a in range(100000) %}{% for b in range(100000) %}{% endfor %}{% endfor %}", "was stopped"),
        ("{{ 'a' * 10**11 }}", "ran out of memory"),
        ("{{ 'a ' * 10**7 }}", "20,000,000 characters, and the limit"),
        ("{{ raise_exception('Roles must alternate') }}", "fails on Line 1 of a.jsonl: Roles must alternate"),
    ],
)
def test_a_template_that_runs_wild_is_stopped(folder, template, cause):
    with pytest.raises(ns.NumstabError, match=cause):
        inputs_from(["hi"], folder, template)


def test_a_huge_line_is_refused_before_it_is_tokenised(folder, tmp_path):
    with pytest.raises(ns.NumstabError, match=r"Line 2 of a\.txt has 4,999,999 characters, and the limit is 1,000,000"):
        ns.trace(folder, data=lines(tmp_path / "a.txt", ["hi", "a " * 2_500_000]))


def test_text_of_which_the_tokenizer_knows_nothing_is_no_evidence(folder, tmp_path):
    run = ns.trace(folder, data=lines(tmp_path / "a.txt", ["hi", "今天 天气"]))
    assert (run.details["data"]["batches"], "does not know: Line 2 of a.txt" in run.evidence) == (1, True)
    with pytest.raises(ns.NumstabError, match="says nothing about a model"):
        ns.trace(folder, "今天 天气")


def test_alpacas_history_comes_before_its_instruction(folder):
    row = {
        "instruction": "and now what is next",
        "history": [["hi", "yo"]],
        "system": "be brief",
        "notes": "one two three four",
    }
    inputs = inputs_from([row], folder, PLAIN)
    assert inputs.batches[0]["input_ids"][0].tolist() == tokens_of(
        folder, [*CHAT, {"role": "user", "content": "and now what is next"}]
    )
    assert "Not read: 'notes'" in inputs.note
