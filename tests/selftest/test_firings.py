"""A planted fault that changes nothing earns no pass. No engine starts here."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from hybridkv.faults.firings import count_firings, fired, firings_file
from hybridkv.faults.settings import FIRINGS_VARIABLE
from hybridkv_checks import load_report
from hybridkv_checks.report.firings import with_firings
from hybridkv_checks.sweep.folder import SweepFolder
from hybridkv_checks.verify.run import TransferRun
from hybridkv_cli import target
from hybridkv_cli.main import main
from tests.report.samples import compared, request, transfer

FAULT = "kernel-block-size"


def test_firings_count_only_once_the_engines_are_ready(tmp_path, monkeypatch):
    monkeypatch.setenv(FIRINGS_VARIABLE, str(firings_file(tmp_path)))
    fired()
    assert count_firings(tmp_path) == 0
    firings_file(tmp_path).touch()
    fired()
    fired()
    assert count_firings(tmp_path) == 2


@pytest.mark.parametrize(("firings", "code"), [(0, 3), (7, 0)])
def test_a_command_passes_only_if_its_fault_fired(firings, code, tmp_path, monkeypatch, capsys):
    pair = SimpleNamespace(firings=lambda: firings)
    monkeypatch.setattr(target, "launch_pair", lambda *_: nullcontext(pair))
    monkeypatch.setattr(TransferRun, "send_through", lambda *_: None)
    monkeypatch.setattr(TransferRun, "report", lambda _: transfer(request(), planted=FAULT))
    words = ["--device", "cpu", "--plant", FAULT, "--out", str(tmp_path)]
    assert main(["verify-transfer", *words]) == code
    assert load_report(tmp_path / "report.json").evidence["fault_firings"] == firings
    assert f"fired {firings} times" in capsys.readouterr().out


def test_a_real_error_fails_beside_a_fault_that_never_fired():
    report = with_firings(transfer(request(transfer=compared(("k", 0))), planted=FAULT), 0)
    assert (report.verdict, report.findings[-1].code) == ("fail", "fault-never-fired")


@pytest.mark.parametrize("planted", [None, "a switch"])
def test_a_run_that_names_no_fault_needs_no_firing(planted):
    assert with_firings(transfer(request(), planted=planted), 0).verdict == "pass"


def test_a_resumed_sweep_keeps_its_firings_and_a_new_one_does_not(tmp_path):
    folder, logs = SweepFolder(tmp_path, ["row"]), tmp_path / "rows/row/pair"
    logs.mkdir(parents=True)
    counts = []
    for resume in (False, True, True, False):
        with folder.claimed(resume):
            counts.append(folder.firings("row"))
            firings_file(logs).write_text("..")
    assert counts == [0, 2, 4, 0]
