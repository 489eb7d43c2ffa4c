"""Each form is read back by a parser of its own."""

import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import typer
from markdown_it import MarkdownIt
from rich.table import Table
from rich.text import Text

from hybridkv_checks import Finding, load_report, write_report
from hybridkv_checks.report.writers.heat_map import by_head
from hybridkv_checks.report.writers.markdown import markdown
from hybridkv_checks.report.writers.share import share
from hybridkv_checks.report.writers.text import caveats, setting
from hybridkv_checks.verify.driver import Route
from hybridkv_checks.verify.routes import join_routes
from hybridkv_cli.console import stdout
from hybridkv_cli.verdict import finish
from tests.report.samples import (
    HOSTILE,
    SHOWN,
    answered,
    hostile,
    over_http,
    request,
    row,
    sweep,
    transfer,
)

CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]")


def forms(report, folder, capsys):
    with pytest.raises(typer.Exit):
        finish(report, folder, as_json=False)
    names = ("report.html", "summary.md", "junit.xml")
    return {"terminal": capsys.readouterr().out} | {n: (folder / n).read_text() for n in names}


def test_no_form_has_a_control_character(tmp_path, capsys):
    written = forms(hostile(), tmp_path, capsys)
    assert [name for name, text in written.items() if CONTROLS.search(text)] == []
    assert written["terminal"].count(SHOWN) == 6
    assert (tmp_path / "report.json").read_text().isascii()
    assert load_report(tmp_path / "report.json").summary == HOSTILE.replace("\udc80", r"\udc80")


def test_the_console_escapes_whatever_it_is_given(capsys):
    table = Table("\x1b[2J")
    table.add_row("[red]a")
    for thing in ("\x1b[2J", Text("\x1b[2J"), table):
        stdout.print(thing)
    shown = capsys.readouterr().out
    assert (shown.count(r"\x1b[2J"), "[red]a" in shown, "\x1b" in shown) == (3, True, False)


def test_junit_holds_the_text(tmp_path):
    write_report(hostile(), tmp_path)
    verdict, check = ElementTree.parse(tmp_path / "junit.xml").iter("testcase")
    assert (check.get("name"), check[0].get("message")) == (SHOWN, SHOWN)
    assert verdict[0].text.count(SHOWN) == 4


@pytest.mark.parametrize("words", [HOSTILE, "- a", "1. a", "+ a", "---", "===", "    a", "> a"])
def test_markdown_holds_the_text(words):
    report = hostile()
    report.summary = words
    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown(report))
    lines = []
    for block in (block for block in blocks if block.type == "inline"):
        assert all(piece.type == "text" or piece.content == "<br>" for piece in block.children)
        lines.append("".join(p.content if p.type == "text" else "\n" for p in block.children))
    assert blocks[3].type == "paragraph_open"
    assert lines[1] == (SHOWN if words == HOSTILE else words.strip())
    assert lines[2:].count(SHOWN) == 5


def test_markdown_fits_a_github_summary():
    report = hostile()
    report.findings = [Finding(code="a", severity="error", message="é" * 9000)] * 400
    text = markdown(report)
    assert len(text.encode()) < 1 << 20
    assert text.endswith("The rest is in report.html.")


def test_every_form_names_the_toys_and_the_unconfirmed_accuracy(tmp_path, capsys):
    report = sweep(row("a", "unconfirmed"), row("b"))
    for name, text in forms(report, tmp_path, capsys).items():
        assert "stood in: toy:granite for real/granite" in text.replace("\\", ""), name
        assert "Accuracy is unconfirmed in 1 of 2 rows" in text, name
    _, unconfirmed, confirmed = ElementTree.parse(tmp_path / "junit.xml").iter("testcase")
    assert unconfirmed.find("skipped").get("message").startswith("unconfirmed")
    assert (confirmed.get("classname"), confirmed[0].tag) == ("sweep (toy stand-ins)", "system-out")


def test_the_heat_map_of_a_deep_model_folds_only_exact_layers():
    shard = {"part": "k", "rank": 0, "axis": "token", "heads": [0, 2], "positions": [0, 1]}
    entries = [shard | {"layer": f"model.layers.{n}.attn", "lanes": 4} for n in range(12)]
    entries[9] |= {"by_head": [0, 4], "by_position": [4]}
    (grid,) = by_head(entries)
    assert grid.prefix == "model.layers."
    assert {label: [cell.level for cell in strip] for label, (strip,) in grid.lines()} == {
        "0.attn to 8.attn": [0, 0],
        "9.attn": [0, 4],
        "10.attn": [0, 0],
        "11.attn": [0, 0],
    }


def test_a_figure_that_cannot_be_drawn_does_not_cost_the_page(tmp_path):
    report = hostile()
    report.findings[0].where = {"map": [{"layer": 1}]}
    write_report(report, tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "<b>FAIL</b>" in page and "could not be drawn" in page


def test_help_and_a_bad_against_import_nothing_slow(tmp_path):
    script = """
import sys
from hybridkv_cli.main import main
checks = ["verify-transfer", "scan-tables", "layout", "sweep", "diff", "selftest"]
given = {"diff": [sys.executable] * 2, "sweep": ["--hybrid-ssm"]}
helped = {main([name, "--help"]) for name in checks}
refused = {main([name, *given.get(name, []), "--against", "gone.json"]) for name in checks}
slow = {"torch", "vllm", "transformers", "lm_eval", "datasets", "scipy", "jinja2"}
print(helped, refused, slow & set(sys.modules))
"""
    run = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path
    )
    assert run.stdout.splitlines()[-1] == "{0} {2} set()"
    assert "No such option" not in run.stderr
    assert run.stderr.count("Cannot read gone.json") >= 5


@pytest.mark.parametrize(
    ("environment", "words"),
    [
        ({}, ", TP 1 to 2, "),
        (
            {"attached": True, "prefill": {}, "decode": {"tp": None}},
            ", attached engines, connector",
        ),
        (
            {"engines": {"prefill": {"tp": 1}, "decode": {"tp": 1}, "decode-2": {"tp": 2}}},
            ", 1 prefill and 2 decode engines, TP 1 to 1/2, ",
        ),
    ],
)
def test_every_form_names_the_engines(tmp_path, capsys, environment, words):
    written = forms(transfer(request(), **environment), tmp_path, capsys)
    assert [name for name, text in written.items() if words not in text] == []


def test_routes_with_and_without_the_probe_share_one_table(tmp_path, capsys):
    reports = transfer(request()), over_http(answered("pass", 1.0))
    routes = Route("prefill", "decode"), Route("prefill", "decode-2")
    report = join_routes(dict(zip(routes, reports, strict=True)))
    page = forms(report, tmp_path, capsys)["report.html"]
    assert "could not be drawn" not in page
    for cell in ("<th>Outputs</th>", "<th>Transfer</th>", "<td>prefill to decode-2</td>"):
        assert cell in page
    assert "| prefill to decode-2 | fail |" in share(report)


@pytest.mark.parametrize(
    ("device", "transport", "warns"),
    [("cuda", "tcp/lo", True), ("cuda", "cuda_ipc/cuda", False), ("cpu", "tcp/lo", False)],
)
def test_the_transport_is_named_and_tcp_between_gpus_is_a_caveat(device, transport, warns):
    report = transfer()
    report.environment.update(device=device, transport=transport)
    assert f"device {device}, transport {transport}" in setting(report)
    assert any("over TCP" in line for line in caveats(report)) == warns
