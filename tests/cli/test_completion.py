import os
import pty
import select
import shutil
import subprocess
import sys
import time

import pytest

from hybridkv_cli.main import main


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("veri", ["verify-transfer", "verify-cache"]),
        ("--vers", ["--version"]),
        ("layout toy:gr", ["toy:granite", "toy:granite-moe"]),
        ("layout --json --device cpu 'toy:fal", ["toy:falcon-h1"]),
        ("layout toy:granite toy:", []),
        ("sweep --model toy:lf", ["toy:lfm2"]),
        ("serve --connector nixl-push+", ["nixl-push+offload"]),
        ("serve --device=c", ["cuda", "cpu"]),
        ("selftest --plant stale-pe", ["stale-peer"]),
        ("doctor --only n", ["nixl"]),
        ("serve --dry", ["--dry-run"]),
        ("serve --out ", []),
        ("serve -- --dry", []),
        ("completion ", ["bash", "zsh", "fish"]),
        ("nonsense --", []),
    ],
)
def test_candidates(capsys, line, expected):
    assert main(["completion", "bash", f"--line=hybridkv {line}"]) == 0
    assert capsys.readouterr().out.split() == expected


SHELLS = {
    "bash": (["--norc"], 'eval "$(hybridkv completion bash)"'),
    "zsh": (["-f"], 'autoload -U compinit; compinit -D -u; eval "$(hybridkv completion zsh)"'),
    "fish": (["--no-config"], "hybridkv completion fish | source"),
}
# It runs the real command for completions alone, and there refuses the slow imports.
PROGRAM = f"""#!{sys.executable}
import sys
if sys.argv[1] != "completion":
    sys.exit("RAN " + "|".join(sys.argv[1:]) + " END")
sys.modules.update(torch=None, vllm=None, transformers=None)
from hybridkv_cli.main import run
run()
"""


@pytest.mark.slow
@pytest.mark.parametrize("shell", SHELLS)
def test_tab_in_a_real_shell(shell, tmp_path):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not on PATH")
    (tmp_path / "hybridkv").write_text(PROGRAM)
    (tmp_path / "hybridkv").chmod(0o755)
    (tmp_path / "earlier.json").touch()
    flags, set_up = SHELLS[shell]
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": str(tmp_path), "TERM": "dumb"}
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        ["setsid", "--ctty", shell, *flags, "-i"],
        cwd=tmp_path,
        env=os.environ | env,
        **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
    )

    def run(keys):
        os.write(ours, f"{keys}\r".encode())
        seen, deadline = "", time.monotonic() + 60
        while " END" not in seen.partition("RAN ")[2]:
            assert time.monotonic() < deadline, seen
            if select.select([ours], [], [], 0.1)[0]:
                seen += os.read(ours, 4096).decode(errors="replace")
        return seen.partition("RAN ")[2].partition(" END")[0]

    try:
        assert run(f"{set_up}; hybridkv ready") == "ready"
        typed = run("hybridkv verify-t\ttoy:fal\t--device=cp\t--agai\tearl\t")
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)
    assert typed == "verify-transfer|toy:falcon-h1|--device=cpu|--against|earlier.json"
