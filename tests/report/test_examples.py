import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
WORKFLOW, PYTEST = ROOT / "examples/github-actions.yml", ROOT / "examples/test_pair.py"
JOB = yaml.safe_load(WORKFLOW.read_text())["jobs"]["check"]


@pytest.mark.parametrize("workflow", [WORKFLOW, ROOT / "examples/nightly-hunt.yml"])
def test_the_workflow_passes_actionlint(workflow):
    if not shutil.which("actionlint"):
        pytest.skip("actionlint is not on PATH")
    run = subprocess.run(["actionlint", workflow], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.slow
@pytest.mark.parametrize("check", JOB["strategy"]["matrix"]["check"])
def test_the_workflow_gives_each_check_options_that_it_takes(tmp_path, check):
    (step,) = [step["run"] for step in JOB["steps"] if step.get("name") == "Check"]
    script = f'hybridkv() {{ "$PYTHON" -m hybridkv_cli "$@" --dry-run; }}\n{step}'
    given = {"PYTHON": sys.executable, "CHECK": check, "MODEL": "toy:granite", "DEVICE": "cpu"}
    run = subprocess.run(
        ["bash", "-ec", script],
        cwd=tmp_path,
        env=os.environ | given,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    assert "granite" in run.stdout


def test_the_docs_show_the_pytest_example_as_it_is():
    assert PYTEST.read_text() in (ROOT / "docs/how-to/gate-ci.md").read_text()


@pytest.mark.slow
@pytest.mark.matrix
def test_the_pytest_example_passes_in_another_project(tmp_path):
    shutil.copy(PYTEST, tmp_path)
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.returncode == 0 and "2 passed" in run.stdout, run.stdout + run.stderr
    for name in ("edges", "load"):
        report = json.loads((tmp_path / "hybridkv-report" / name / "report.json").read_text())
        assert report["evidence"]["bytes_compared"] > 0
