import shlex

import pytest

from hybridkv.errors import UsageError
from hybridkv.launch.planning.flags import Flags, scaled_count


def parse(text):
    return Flags.parse(shlex.split(text))


@pytest.mark.parametrize(
    ("below", "above", "merged"),
    [
        ("--dtype float32 --seed 1", "--dtype=half", "--seed 1 --dtype half"),
        ("--max-num-seqs 4", "--max_num_seqs 8", "--max-num-seqs 8"),
        ("--tensor-parallel-size 1", "-tp 2", "--tensor-parallel-size 2"),
        ("--tensor-parallel-size 1", "--tensor-parallel 2", "--tensor-parallel-size 2"),
        ("--enforce-eager", "--no-enforce-eager", "--no-enforce-eager"),
        ("--enable-prefix-caching", "--disable-prefix-caching", "--disable-prefix-caching"),
        ("--served-model-name a b", "--served-model-name c", "--served-model-name c"),
        ("--max-model-len 8", "--max-model-len -1 -O3", "--max-model-len=-1 -O3"),
        ("--middleware a", "--middleware b --middleware a", "--middleware b --middleware a"),
        ("-cc.custom_ops+ a", "-cc.custom_ops+ b", "--compilation-config.custom_ops+ a,b"),
        ("", "--chat-template '- a=b' --x=--y", "'--chat-template=- a=b' --x=--y"),
    ],
)
def test_the_upper_layer_wins_under_any_spelling(below, above, merged):
    assert (parse(below) | parse(above)).words() == tuple(shlex.split(merged))


def test_dotted_flags_fold_into_the_json_object():
    flags = parse("""--x '{"a": 1, "b": {"c": 2}}' --x.b.d 3 --x.e_f text --x.g+ h,i""")
    assert flags.json_object("--x") == {
        "a": 1,
        "b": {"c": 2, "d": 3},
        "e_f": "text",
        "g": ["h", "i"],
    }
    assert flags.without("--x").words() == ()


def test_a_config_file_ranks_below_the_flags_beside_it(tmp_path):
    path = tmp_path / "serve.yaml"
    lines = ["\ufeffmax_model_len: 64", "dtype: half", "", "enforce-eager: false", "x: {a: 1}"]
    path.write_text("\r\n".join([*lines, "disable-log-stats: false"]), encoding="utf-8")
    expected = """--max-model-len 64 --no-enforce-eager --x '{"a": 1}' --dtype float32"""
    assert parse(f"--dtype float32 --config {path}") == parse(expected)


@pytest.mark.parametrize(
    ("content", "message"), [(None, "Cannot read"), ("a: [", "not valid YAML"), ("- a", "lines")]
)
def test_a_bad_config_file_is_named(tmp_path, content, message):
    path = tmp_path / "serve.yaml"
    if content:
        path.write_text(content)
    with pytest.raises(UsageError, match=message) as error:
        parse(f"--config {path}")
    assert str(path) in error.value.message


@pytest.mark.parametrize(
    ("text", "count"),
    [("64", 64), ("2k", 2000), ("2K", 2048), ("1.5k", 1500), ("-1", None), ("auto", None)],
)
def test_counts_read_as_in_vllm(text, count):
    assert scaled_count(text) == count
