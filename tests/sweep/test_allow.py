import pytest

from hybridkv.errors import UsageError
from hybridkv_checks import load_matrix, load_suite
from hybridkv_cli.main import main

BUG = "padded-one-token-prompt"


def rows_of(tmp_path, text):
    (tmp_path / "m.toml").write_text(f'model = "toy:qwen3.5"\n{text}')
    return load_matrix(tmp_path / "m.toml").rows


def test_a_rows_bugs_add_to_those_above_it(tmp_path):
    rows = rows_of(tmp_path, f'allow = "nixl-window-edge"\n[[row]]\n[[row]]\nallow = ["{BUG}"]')
    assert [row.allow for row in rows] == [("nixl-window-edge",), ("nixl-window-edge", BUG)]


@pytest.mark.parametrize("value", ['["no-such-bug"]', '["nixl-block-sizes"]', "true"])
def test_only_a_known_bug_that_gives_wrong_state_can_be_allowed(tmp_path, value):
    with pytest.raises(UsageError, match="line 3: allow"):
        rows_of(tmp_path, f"[[row]]\nallow = {value}")


def test_of_the_built_in_rows_only_that_with_drafts_allows_a_bug():
    rows = [row for name in ("hybrid-ssm", "sliding-window", "tp") for row in load_suite(name).rows]
    assert {row.name: row.allow for row in rows if row.allow} == {"qwen3.5-1-1-mtp": (BUG,)}


@pytest.mark.parametrize("command", ["sweep", "scan-tables", "layout", "verify-transfer"])
def test_an_unknown_name_is_bad_usage(command, capsys):
    assert main([command, "--allow", "no-such-bug"]) == 2
    assert "no known bug" in capsys.readouterr().err
