"""Settings that could only end in a false alarm or a crash exit 2 before any engine starts."""

import pytest

from hybridkv_cli.main import main

DUMMY = "-- --load-format dummy"
MTP = "-- -sc.method=mtp -sc.num_speculative_tokens=2"


def dry_run(line):
    command, *words = line.split()
    return main([command, "--device", "cpu", "--dry-run", *words])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        *(
            (f"{command} --decode-tp 2 {DUMMY}", "different random weights")
            for command in ("verify-transfer", "scan-tables", "soak", "sweep --model toy:qwen3")
        ),
        (f"verify-transfer --decode-tp 1,2 {DUMMY}", "prefill and decode-2"),
        (f"verify-transfer toy:granite-moe --decode-args=-dp=2 {DUMMY}", "--data-parallel-size"),
        ("verify-transfer --decode-args=--load-format=dummy", "Only one of"),
        (f"verify-transfer {MTP}", "toy:nemotron-h has no MTP layer"),
        (f"layout toy:deepseek-v3 {MTP}", "no MTP layer"),
        (f"sweep --model toy:qwen3 {MTP}", "no MTP layer"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(line, words, capsys):
    assert dry_run(line) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    "line",
    [
        f"verify-transfer --prefill-tp 2 --decode-tp 2 {DUMMY}",
        f"verify-transfer toy:qwen3 --decode-args=-dp=2 {DUMMY}",
        f"serve --decode-tp 2 {DUMMY}",
        "layout --decode-tp 2",
        f"verify-transfer toy:qwen3.5 {MTP}",
        f"verify-transfer toy:gemma4 {MTP} -sc.model=org/assistant",
    ],
)
def test_its_sound_neighbours_are_not(line):
    assert dry_run(line) == 0
