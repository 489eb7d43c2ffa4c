"""Launches that reuse an import. The fast tests fork stand-ins, after an import of nothing."""

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import psutil
import pytest

from hybridkv.errors import UsageError
from hybridkv.faults import planting
from hybridkv.faults.settings import PLANT_VARIABLE
from hybridkv.launch import PairConfig, keep_imports, launch_pair, plan_pair
from hybridkv.launch.planning import devices
from hybridkv.launch.process import kept_imports, pair
from hybridkv.probe.settings import TOKEN_VARIABLE
from tests.launch.support import family, living, wait_for

FORK_SERVER = """
import os, runpy, sys
from hybridkv.launch.process import fork_server

def import_vllm():
    os.environ["IMPORTED_BY"] = str(os.getpid())
    return lambda: runpy.run_path(sys.argv[0], run_name="__main__")

fork_server.import_vllm, fork_server.plant_faults = import_vllm, lambda: None
fork_server.main()
"""


@pytest.fixture
def launch(plan_for, stand_ins, tmp_path, monkeypatch):
    """Launches have a pool of their own, which nothing keeps yet."""
    monkeypatch.setattr(devices, "find_gpus", lambda device: [])
    monkeypatch.setattr(pair, "_FORK_SERVER", (sys.executable, "-c", FORK_SERVER))
    idle_trees = kept_imports._IdleTrees()
    for module in (kept_imports, pair):
        monkeypatch.setattr(module, "idle_trees", idle_trees)

    def launch(name="logs", **fields):
        return launch_pair(plan_for(**{"router": False} | fields), tmp_path / name)

    return launch


def variables(engines, role="decode"):
    return httpx.get(engines.endpoints[role].url, trust_env=False).json()["env"]


def importer_of(launching):
    with launching as engines:
        return psutil.Process(int(variables(engines)["IMPORTED_BY"]))


def test_a_later_launch_gets_the_import_and_nothing_else_of_an_earlier_one(
    launch, tmp_path, monkeypatch
):
    with keep_imports():
        monkeypatch.setenv(PLANT_VARIABLE, "flip-bit")
        with launch("first", probe=True, router=True) as first:
            earlier, processes = variables(first), family(first.pids["decode"])
            assert earlier[PLANT_VARIABLE] == "flip-bit"
            (litter := Path(earlier["TMPDIR"], "socket")).touch()
        assert [it.pid for it in living(processes)[1:]] == [int(earlier["IMPORTED_BY"])]
        assert not litter.exists()
        written = {log: log.read_text() for log in (tmp_path / "first").iterdir()}

        monkeypatch.delenv(PLANT_VARIABLE)
        with pytest.raises(UsageError, match="--bogus"), launch("refused", decode_args=["--bogus"]):
            pass
        with launch("second", decode_env={PLANT_VARIABLE: "tp-reshard"}) as second:
            later = variables(second, "prefill")
            assert later["IMPORTED_BY"] == earlier["IMPORTED_BY"]
            assert not later.keys() & {PLANT_VARIABLE, TOKEN_VARIABLE}
            assert variables(second)[PLANT_VARIABLE] == "tp-reshard"
            assert "Loading model" in second.logs["decode"].read_text()
            processes += family(second.pids["decode"])
        assert "An earlier launch" in (tmp_path / "second/launcher.log").read_text()
        assert {log: log.read_text() for log in written} == written
    assert living(processes) == []
    assert not litter.parent.exists()


def test_other_surroundings_get_another_import_and_the_oldest_makes_room(
    launch, tmp_path, monkeypatch
):
    with keep_imports():
        importers = [importer_of(launch(one_engine=True))]
        importers.append(importer_of(launch(one_engine=True, decode_env={"ANY": "1"})))
        monkeypatch.setenv("ANY", "2")
        importers.append(importer_of(launch(one_engine=True)))
        monkeypatch.chdir(tmp_path)
        importers.append(importer_of(launch(one_engine=True)))
        assert len(set(importers)) == 4
        assert living(importers) == importers[1:]


def test_launches_side_by_side_share_nothing(launch):
    with keep_imports(), ExitStack() as stack:
        importer_of(launch())
        kept = stack.enter_context(launch("kept"))
        assert importer_of(launch()).pid != int(variables(kept)["IMPORTED_BY"])
        kept.raise_if_dead()


def test_a_fork_server_that_dies_costs_only_its_import(launch):
    with keep_imports():
        (idle := importer_of(launch())).kill()
        wait_for(lambda: not idle.is_running())
        with launch() as engines:
            (busy := psutil.Process(int(variables(engines)["IMPORTED_BY"]))).kill()
            wait_for(lambda: not busy.is_running())
            engines.raise_if_dead()
        assert living([importer_of(launch())])


def test_outside_the_block_no_fork_server_stays(launch):
    with launch() as engines:
        assert not psutil.pid_exists(int(variables(engines)["IMPORTED_BY"]))


@pytest.mark.slow
@pytest.mark.matrix
def test_kill_9_between_launches_leaves_no_process(tmp_path):
    script = """
import sys
from hybridkv.launch import PairConfig, keep_imports, launch_pair, plan_pair

with keep_imports():
    with launch_pair(plan_pair(PairConfig(device="cpu", one_engine=True, router=False)), "logs"):
        pass
    print(flush=True)
    sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with psutil.Popen([sys.executable, "-c", script], cwd=tmp_path, **pipes) as launcher:
        assert launcher.stdout.readline()
        waiting = launcher.children(recursive=True)
        launcher.kill()
    assert len(waiting) == 2
    wait_for(lambda: not living(waiting))


@pytest.mark.slow
def test_a_fault_is_only_in_the_real_pair_that_was_launched_for_it(tmp_path):
    from hybridkv_checks import Workload, verify_transfer

    healthy = PairConfig(device="cpu", probe=True, router=False)
    supervisors, verdicts = set(), []
    with keep_imports():
        for config in (planting(healthy, "success-wrong-bytes"), healthy):
            with launch_pair(plan_pair(config), tmp_path) as engines:
                supervisors.add(psutil.Process(engines.pids["decode"]).parent())
                report = verify_transfer(engines, Workload(lengths=[40]))
                verdicts.append((report.verdict, engines.firings() > 0))
                assert report.environment["transport"] != "unknown"
    assert verdicts == [("fail", True), ("pass", False)]
    assert len(supervisors) == 1
