import json
import tracemalloc

import pytest

from hybridkv.errors import HybridKVError, UsageError
from hybridkv_checks import load_prompts
from hybridkv_checks.scenario.prompts import PromptFile

CHAT = [{"role": "user", "content": "Grüß dich"}]
RECORDS = [{"prompt": "two\nlines"}, {"messages": CHAT}, {"token_ids": [5, 6]}, {"prompt": [7]}]
CONTENTS = ["two\nlines", CHAT, [5, 6], [7]]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


@pytest.fixture(autouse=True, params=[1, 1 << 20], ids=["by-line", "whole"])
def chunk_size(request, monkeypatch):
    monkeypatch.setattr("hybridkv_checks.text_files._CHUNK_SIZE", request.param)


def load(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_prompts(tmp_path / name)


@pytest.mark.parametrize(
    "content",
    [
        JSONL,
        JSONL.rstrip(),
        JSONL.replace("\n{", "\r\n\r\n{"),
        JSONL.replace("\n{", "\r{"),
        JSONL.replace("\n{", "\n\ufeff{"),
        JSONL.encode("utf-8-sig"),
        JSONL.encode("utf-16"),
        JSONL.encode("utf-32"),
        ("\ufeff" + JSONL).encode("utf-16-be"),
        ("\ufeff" + JSONL).encode("utf-32-be"),
        "\n \n" + json.dumps(RECORDS, indent=1),
        JSONL.replace('"prompt"', '"id": 1, "messages": null, "Prompt"'),
        json.dumps(RECORDS),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS).replace("{\n ", "{"),
    ],
)
@pytest.mark.parametrize("name", ["p.jsonl", "P.JSON", "p"])
def test_json_reads_the_same_however_it_was_saved(tmp_path, name, content):
    assert [prompt.content for prompt in load(tmp_path, name, content)] == CONTENTS


@pytest.mark.parametrize(
    ("content", "read"),
    [
        (json.dumps(CHAT + CHAT), {"line 1": CHAT + CHAT}),
        (json.dumps([CHAT, [5, 6]]), {"item 1": CHAT, "item 2": [5, 6]}),
        (f"{json.dumps(CHAT)}\n[5, 6]", {"line 1": CHAT, "line 2": [5, 6]}),
        ("[5, 6]", {"line 1": [5, 6]}),
        ('[{"prompt": "a\ufeffb", "score": NaN}]', {"item 1": "a\ufeffb"}),
    ],
)
def test_an_array_is_one_prompt_or_a_list_of_them(tmp_path, content, read):
    prompts = load(tmp_path, "p.json", content)
    assert {prompt.label.removeprefix("p.json, "): prompt.content for prompt in prompts} == read


def test_an_array_on_one_line_never_becomes_one_string(tmp_path, monkeypatch):
    monkeypatch.setattr("hybridkv_checks.text_files._CHUNK_SIZE", 1 << 14)
    monkeypatch.setattr("hybridkv_checks.scenario.prompts._MOST_BYTES_IN_MEMORY", 1)
    records = [{"prompt": "word " * 200 + "🙂"}] * 4000
    size = (tmp_path / "p.json").write_bytes(json.dumps(records, ensure_ascii=False).encode())
    tracemalloc.start()
    try:
        assert len(PromptFile(tmp_path / "p.json")) == len(records)
        assert tracemalloc.get_traced_memory()[1] < 3 * size
    finally:
        tracemalloc.stop()


def test_text_lines_stay_text(tmp_path):
    prompts = load(tmp_path, "p.txt", '\ufeff{"prompt": 1}\r\n\r\n  [bold]a\u2028b\x0c \n12')
    assert [prompt.content for prompt in prompts] == [
        '{"prompt": 1}',
        "  [bold]a\u2028b\x0c ",
        "12",
    ]
    assert [prompt.label for prompt in prompts] == [f"p.txt, line {n}" for n in (1, 3, 4)]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (JSONL[:-8], "line 4: cut off"),
        ("\n \n", "holds no prompts"),
        ("[]", "empty prompt"),
        ('\n{"question": "a"}', r"line 2 has no prompt; its keys are \['question'\]"),
        ('{"prompt": "a", "token_ids": [1]}', "has both prompt and token_ids"),
        ('{"prompt": ""}', "empty prompt"),
        ('{"token_ids": [1, -2]}', "whole numbers from 0 up"),
        ('{"token_ids": [true]}', "whole numbers from 0 up"),
        ('{"messages": ["hi"]}', "each with a"),
        ('"a"\n"é"'.encode("cp1252"), "line 2: not UTF-8"),
        (('"a"\n' * 9999 + '"é"\n"a"').encode("cp1252"), "line 10000: not UTF-8"),
        ('"a"\n"b"'.encode("utf-16")[:-1], "line 2: not UTF-16"),
        ('"a"\n\n{\n"prompt":\n\n', "line 3: cut off"),
        ('"a"'.encode("utf-16-le"), "zero bytes"),
        ('{"prompt": "\\ud83d"}', "half of a character"),
        ("[" * 100_000, "too deep"),
        (json.dumps(RECORDS)[:-1], "line 1: cut off"),
        ('["a", {"question": "a"}]', "item 2 has no prompt"),
        ('["a", "\\ud83d"]', "item 2 holds half of a character"),
        (f'["a", {"[" * 70}{"]" * 70}]', "item 2: nested more than 64"),
        (f'["a", [{"1" * 5000}]]', "item 2: too deep or too long"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_files_are_refused_with_the_place_and_the_cause(tmp_path, content, words):
    with pytest.raises(UsageError, match=words):
        load(tmp_path, "p.jsonl", content)


@pytest.mark.parametrize("in_memory", [1, 1 << 20])
def test_a_prompt_file_gives_what_load_prompts_does(tmp_path, monkeypatch, in_memory):
    monkeypatch.setattr("hybridkv_checks.scenario.prompts._MOST_BYTES_IN_MEMORY", in_memory)
    loaded, prompts = load(tmp_path, "p.jsonl", JSONL), PromptFile(tmp_path / "p.jsonl")
    (tmp_path / "p.jsonl").write_text('"changed"')
    assert list(prompts) == list(prompts) == loaded
    assert (len(prompts), prompts[-1], prompts[1:3]) == (4, loaded[-1], loaded[1:3])


def test_a_temporary_folder_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("hybridkv_checks.scenario.prompts._MOST_BYTES_IN_MEMORY", 1)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "gone"))
    (tmp_path / "p.jsonl").write_text(JSONL)
    with pytest.raises(HybridKVError, match="in a temporary file"):
        PromptFile(tmp_path / "p.jsonl")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"gone\.txt: No such file"):
        load_prompts(tmp_path / "gone.txt")
