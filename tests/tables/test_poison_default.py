"""Which scans of the command poison freed blocks."""

import pytest

from hybridkv_cli.commands import scan_tables
from hybridkv_cli.main import main


@pytest.mark.parametrize(
    ("words", "poisons"),
    [
        ("", True),
        ("--one-engine", True),
        ("--connector nixl", True),
        ("--no-poison", False),
        ("--plant resume-column", False),
        ("--connector nixl+offload", False),
        ("--connector nixl+offload --poison", True),
    ],
)
def test_launched_engines_are_poisoned_unless_that_could_harm_them(words, poisons, monkeypatch):
    class Chosen(BaseException):
        pass

    def scan(engines, options, *_):
        raise Chosen(options.poison)

    class Run:
        progress = None

    monkeypatch.setattr("hybridkv_checks.tables.run.Scan", scan)
    monkeypatch.setattr(scan_tables, "run_check", lambda _name, _output, check, _: check(Run))
    with pytest.raises(Chosen) as chosen:
        main(["scan-tables", "--device", "cpu", *words.split()])
    assert chosen.value.args == (poisons,)
