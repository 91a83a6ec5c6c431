import json

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

import numstab_core as ns
from numstab_core.models.inputs.built_in_texts import PROSE
from numstab_core.models.inputs.data_files import Medium, read_data
from numstab_core.models.inputs.prompt import MOST_EXAMPLES
from tests.cli.driving import numstab
from tests.models.tiny import FOR_TEXT, lines, saved, words


def examples(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(each.text, each.second, each.target) for each in read_data(path, Medium.TEXT, "It").examples]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "Café, please\n007\n"),
        ("a.TXT", "\ufeffCafé, please \r\n\r\n007"),
        ("a.txt", "Café, please\r007\r"),
        ("a.jsonl", '{"id": 1, "Prompt": "Caf\\u00e9, please"}\n\n"007"\n'),
        ("a.csv", '\ufeffid, Text\r\n1, "Café, please"\r\n,\r\n2,007\r\n'),
        ("a.tsv", "sentence\tlabel\nCafé, please\t1\n007\n"),
        ("a.tsv", 'id,text\n1,"Café, please"\n2,007\n'),
        ("a.csv", "id;text\r\n1;Café, please\r\n2;007\r\n"),
        ("a.csv", "sep=;\nOur prompts, May;\n;\ntext;id\nCafé, please;1\n007;2\n"),
        ("a.csv", "text\nCafé, please\n007\n"),
        ("a.json", '[\n {"prompt": "Café, please"},\n "007"\n]'),
        ("a.json", '{"prompt": "Café, please"}\n{"prompt": "007"}'),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_prompts_read_alike_however_they_were_saved(tmp_path, name, content, encoding):
    saved_as = content.removeprefix("\ufeff").encode(encoding)
    assert examples(tmp_path / name, saved_as) == [("Café, please", "", ""), ("007", "", "")]
    assert ("Windows-1252" in read_data(tmp_path / name, Medium.TEXT, "It").note) == (
        b"\xe9," in saved_as and encoding == "cp1252"
    )


def test_stray_quotes_stay_in_their_rows_and_real_ones_join_lines(tmp_path):
    texts = ['"It was late', "nobody came", 'or so he said"', 'a 5" disk']
    for kept in (texts, texts[:3]):
        table = "".join(f"{index}\t{text}\n" for index, text in enumerate(kept))
        assert [text for text, _, _ in examples(tmp_path / "a.tsv", f"id\ttext\n{table}")] == kept
    texts.append("two\nlines")
    pd.DataFrame({"text": texts}).to_csv(tmp_path / "a.tsv", sep="\t")
    assert [each.text for each in read_data(tmp_path / "a.tsv", Medium.TEXT, "It").examples] == texts


def jsonl(rows):
    return "\n".join(map(json.dumps, rows))


PROBLEMS = [f"A crate holds {count} pears, and two are taken out." for count in range(6)]


@pytest.mark.parametrize(
    "others", [{"source": "sums"}, {"source": "Sums, part 1"}, {"input": "n/a", "id": "0a1b" * 20}, {"query": "q1"}]
)
@pytest.mark.parametrize("column", ["problem", "content"])
def test_a_label_is_not_taken_for_the_text(tmp_path, others, column):
    found = examples(tmp_path / "a.jsonl", jsonl(others | {column: text} for text in PROBLEMS))
    assert [text for text, _, _ in found] == PROBLEMS


@pytest.mark.parametrize("label", ["source", "instruction", "text"])
@pytest.mark.parametrize("nested", [str, lambda text: {"turns": [text]}])
def test_beside_an_unknown_column_of_text_the_user_is_asked_which(tmp_path, label, nested):
    with pytest.raises(ns.NumstabError, match=f"has '{label}' and 'body'.*Which column"):
        examples(tmp_path / "a.jsonl", jsonl({label: "Some sums", "body": nested(text)} for text in PROBLEMS))


def test_a_source_with_its_translation_and_a_question_with_a_long_answer_are_text(tmp_path):
    for row in ({"source": "{}", "target": "Eine Kiste"}, {"question": "{}", "answer": "Take two away. " * 9}):
        rows = ({name: value.format(text) for name, value in row.items()} for text in PROBLEMS)
        assert [text for text, _, _ in examples(tmp_path / "a.jsonl", jsonl(rows))] == PROBLEMS


def test_columns_give_pairs_and_targets(tmp_path):
    assert examples(tmp_path / "a.csv", 'context,question\n"two\nlines",why\n') == [("why", "two\nlines", "")]
    assert examples(tmp_path / "a.jsonl", '{"instruction": "a", "input": "b", "output": "c"}') == [("a", "b", "c")]
    alpaca = '{"instruction": "a", "input": "b", "output": "c", "text": "a b c"}'
    assert examples(tmp_path / "a.jsonl", alpaca) == [("a", "b", "c")]
    assert examples(tmp_path / "a.jsonl", '{"text": "a", "target": 0}') == [("a", "", "")]
    assert examples(tmp_path / "a.csv", "source,document,summary\nbbc,a,b\n") == [("a", "", "b")]
    assert "with the text of 'document' and 'summary'" in read_data(tmp_path / "a.csv", Medium.TEXT, "It").note
    assert examples(tmp_path / "a.tsv", 'text\n"Go," he said\n') == [('"Go," he said', "", "")]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "Сегодня хорошая погода".encode("cp1251"), "Save it as UTF-8"),
        ("a.txt", "Café\nCafé".encode()[:-1], "or is damaged"),
        ("a.csv", "text,Text\na,b\n", "two columns called 'text'"),
        ("a.csv", "utterance,intent\nwhy,question\nhello,greeting\n", "it has 'utterance' and 'intent'"),
        ("a.tsv", 'id\ttext\tnote\n1\t"a\tx\n2\tb"\n', "one text or several"),
        ("a.jsonl", '{"article": "Apollo 3", "body": "It was a flight to the moon and back."}', "Which column"),
        ("a.jsonl", '{"input": "seq3", "sequence": "MKTAYIAKQRQISFVKSHFSRQ"}', "Which column"),
        ("a.txt", np.arange(9.0).tobytes(), "Save it as UTF-8"),
        ("a.tsv", 'text\n"It was late\nor so he said"\n', "Line 2 opens a quote.*one text or several"),
        ("a.txt", " \n\n", "no text in a.txt"),
        ("a.txt", "a\n" * (MOST_EXAMPLES + 1), "more than 10,000 examples"),
        ("a.csv", "first prompt\nsecond prompt\n", "no column called text.*'first prompt'"),
        ("a.csv", "id,text\n1,yes, and no\n", "Line 2 of a.csv has more cells"),
        ("a.csv", 'text\n"never closed\nnext\n', "quote out of place"),
        ("a.csv", "text,id\n,1\n", "Line 2 of a.csv has an empty text"),
        ("a.jsonl", '{"text": "a"}\n{"text":\n', "Line 2 of a.jsonl is not JSON"),
        ("a.jsonl", '{"prompt": null}', "has an empty text"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "a part of type image"),
        ("a.jsonl", '{"text": ["a"]}', "a list where its text should be a string"),
        ("a.jsonl", '{"messages": ["hello"]}', "a role and a text"),
        ("a.png", "", "It takes text, and there is no such file in a.png"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_wrong_with_a_file_is_named(tmp_path, name, content, cause):
    with pytest.raises(ns.NumstabError, match=cause):
        examples(tmp_path / name, content)


def test_a_folder_is_read_to_any_depth_and_what_is_left_out_is_said(tmp_path):
    (tmp_path / "more").mkdir()
    for name in ("b.txt", "more/a.txt", "._b.txt", "cat.png", "more/LICENSE.txt", "more/dataset_info.json"):
        (tmp_path / name).write_text(name)
    data = read_data(tmp_path, Medium.TEXT, "It")
    assert [each.text for each in data.examples] == ["b.txt", "more/a.txt"]
    assert "3 files, such as cat.png" in data.note


class TwoInputs(nn.Module):
    def forward(self, x, gain):
        return x * gain


def test_named_arrays_are_a_modules_arguments(tmp_path):
    np.savez(tmp_path / "calm.npz", x=np.ones((2, 3), ">f8"), gain=np.float32(2))
    save_file({"x": torch.full((2, 3), 300.0), "gain": torch.tensor([300.0])}, tmp_path / "loud.safetensors")
    assert ns.trace(TwoInputs(), data=tmp_path / "calm.npz").verdict == "safe"
    run = ns.trace(TwoInputs(), data=tmp_path)
    assert (run.verdict, run.details["data"]["blamed"][0]["label"]) == ("unsafe", "loud.safetensors")
    np.savez(tmp_path / "calm.npz", x=np.ones(3), gian=np.ones(3))
    with pytest.raises(ns.NumstabError, match="holds x and gian, but the model's arguments are x and gain"):
        ns.trace(TwoInputs(), data=tmp_path)
    with pytest.raises(ns.NumstabError, match="either data or other inputs"):
        ns.trace(TwoInputs(), torch.ones(3), data=tmp_path)


@pytest.fixture
def folder(tmp_path):
    saved(
        tmp_path / "model",
        transformers.LlamaForCausalLM,
        **FOR_TEXT | {"initializer_range": 0.02},
        max_position_embeddings=3000,
    )
    return tmp_path / "model"


def test_the_limit_is_the_models_own_context(folder, tmp_path):
    assert ns.trace(folder, "a " * 2998).details["output"]["tokens"] == 3000
    with pytest.raises(
        ns.NumstabError, match=r"Line 2 of a\.txt has 3,001 tokens, and the limit for this model is 3,000"
    ):
        ns.trace(folder, data=lines(tmp_path / "a.txt", ["a", "a " * 2999]))


def test_each_command_that_runs_a_model_takes_data(folder, tmp_path):
    data = lines(tmp_path / "prompts.txt", words(5))
    traced, planned = (json.loads(numstab(name, folder, "--data", data, "--json").stdout) for name in ("trace", "plan"))
    assert (traced["data"]["batches"], traced["output"]["tokens"]) == (5, 5 * 14)
    assert "Searched on 3 batches (42 tokens), and verified on another 2" in planned["evidence"]
    assert (
        json.loads(numstab("check", folder, "--data", data, "--json").stdout)["tests"]["forward"]["metrics"][
            "successful_passes"
        ]
        == 5
    )
    assert "At its task: perplexity" in numstab("trace", folder, "--data", data, "--verbose").stdout


def test_the_built_in_text_comes_to_about_2000_tokens(hub_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub_model("distilbert/distilgpt2"))
    assert 1800 < sum(len(tokenizer(example.text).input_ids) for example in PROSE) < 2200
