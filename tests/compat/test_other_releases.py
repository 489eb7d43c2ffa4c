"""Whole commands on a vLLM that is too old, or that has lost or changed what they need."""

import importlib.metadata
import json
import os
import subprocess
import sys

import pytest

from hybridkv.compat.known_bugs import KNOWN_BUGS
from hybridkv.compat.releases import SUPPORTED_TEXT, Release, release_of
from hybridkv_cli.main import main
from tests.compat.edited_vllm import add_plugin, edited_vllm

SCHEDULER = "vllm.v1.core.sched.scheduler"


@pytest.mark.parametrize(
    ("version", "release"),
    [
        ("0.36.0", Release(0, 36)),
        ("0.35.1+cu130", Release(0, 35)),
        ("0.36.0+vendor.dev", Release(0, 36)),
        ("0.37.0rc1", Release(0, 37)),
        ("0.36.1.dev7+gabc", None),
        ("0.1.dev1", None),
        ("dev", None),
        (None, None),
    ],
)
def test_a_version_is_read_as_its_release(version, release):
    assert release_of(version) == release


@pytest.mark.parametrize(
    ("version", "may_have_it"),
    [("0.35.0", True), ("0.35.1.dev40+gabc", True), ("0.36.0", False), ("0.36.1.dev2", False)],
)
def test_a_build_from_between_two_releases_may_have_the_bugs_of_either(version, may_have_it):
    assert KNOWN_BUGS["nixl-copied-groups"].may_be_in(version) == may_have_it
    assert KNOWN_BUGS["nixl-window-edge"].may_be_in(version)


@pytest.mark.parametrize(
    "line",
    ["verify-transfer", "scan-tables", "layout", "selftest", "soak", "serve", "sweep --hybrid-ssm"],
)
def test_a_release_that_is_too_old_is_refused_at_once(line, monkeypatch, tmp_path, capsys):
    version = importlib.metadata.version
    monkeypatch.setattr(
        importlib.metadata, "version", lambda name: "0.34.0" if name == "vllm" else version(name)
    )
    monkeypatch.chdir(tmp_path)
    assert main([*line.split(), "--device", "cpu"]) == 3
    said = " ".join(capsys.readouterr().err.split())
    assert f"is 0.34.0, which is too old: hybridkv works with vLLM {SUPPORTED_TEXT}" in said
    assert not list(tmp_path.rglob("*.log"))


def run(line, python_path, out):
    """The exit code and the report. In a process of its own, which finds that vLLM first."""
    path = os.pathsep.join([str(python_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    argv = [sys.executable, "-m", "hybridkv_cli", *line.split(), "--device", "cpu", "--json"]
    done = subprocess.run(
        [*argv, "--out", out], env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "module", "edit", "named"),
    [
        (
            "verify-transfer",
            "vllm.v1.worker.gpu.kv_connector",
            ("def pre_forward(", "def before_forward("),
            "The probe needs internals that this vLLM lacks: "
            "vllm.v1.worker.gpu.kv_connector.KVConnector.pre_forward is missing.",
        ),
        (
            "scan-tables",
            "vllm.v1.core.block_pool",
            ("def touch(self, ", "def touch(self, pool, "),
            "BlockPool.touch takes (pool, blocks)",
        ),
        (
            "layout",
            "vllm.v1.engine.core",
            ("_initialize_kv_caches", "_plan_caches"),
            "EngineCore._initialize_kv_caches is missing",
        ),
        (
            "verify-transfer --plant transfer-bypassed",
            SCHEDULER,
            ("def add_request(self, request: Request", "def add_request(self, request, now=0"),
            "The planted fault transfer-bypassed needs",
        ),
    ],
    ids=["probe", "scan-tables", "layout", "fault"],
)
def test_what_a_command_lacks_is_named_before_any_engine_starts(
    line, module, edit, named, tmp_path
):
    status, report = run(line, edited_vllm(tmp_path / "site", {module: edit}), tmp_path / "out")
    assert (status, report["verdict"]) == (3, "inconclusive")
    assert named in report["findings"][0]["message"]
    # The launcher's own log is that of the import, which runs beside the check.
    assert {log.name for log in (tmp_path / "out").glob("*.log")} <= {"launcher.log"}


# It changes two signatures once they are loaded, where no source shows it.
CHANGING_PLUGIN = """
import functools

@functools.cache
def load():
    from vllm.v1.core.sched.scheduler import Scheduler
    from hybridkv.connector.transport import Transport

    add, prepare = Scheduler.add_request, Transport.prepare
    Scheduler.add_request = lambda self, request, at_front=False: add(self, request)

    class Checked(Transport):
        def prepare(self, remote, runs):
            return super().prepare(remote, runs, True)

    Transport.prepare = lambda self, remote, runs, checked: prepare(self, remote, runs)
    Transport.__new__ = lambda *_, **__: object.__new__(Checked)
"""


@pytest.mark.slow
@pytest.mark.matrix
def test_selftest_loses_only_the_faults_that_have_lost_their_place(tmp_path):
    """One has lost it in the source, one in the running engine, and one in its own mechanism."""
    head = "def update_requests(self, {}) -> None:"
    edit = (
        head.format("scheduler_output: SchedulerOutput"),
        head.format("step") + "\n        scheduler_output = step",
    )
    site = edited_vllm(tmp_path / "site", {"vllm.v1.worker.gpu.model_runner": edit})
    add_plugin(site, CHANGING_PLUGIN)
    lost = ["reused-block-race", "transfer-bypassed", "failed-load-mishandled"]
    plants = " ".join(f"--plant {name}" for name in [*lost, "success-wrong-bytes"])
    status, report = run(f"selftest --healthy 0 {plants}", site, tmp_path / "out")
    messages = [finding["message"] for finding in report["findings"]]
    assert status == 3, messages
    assert [(row["fault"], row["caught"]) for row in report["evidence"]["faults"]] == [
        ("success-wrong-bytes", True)
    ]
    for words in (
        "GPUModelRunner.update_requests takes (step)",
        "Scheduler.add_request takes (request, at_front)",
        "The planted fault failed-load-mishandled does not fit prepare",
    ):
        assert any(words in message for message in messages), messages
