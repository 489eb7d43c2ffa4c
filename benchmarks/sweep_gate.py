"""Simulates the sweep's accuracy gate beside the rule "within 0.05 of the expected score".

python benchmarks/sweep_gate.py --out reports/sweep-gate.md
"""

import argparse
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
from connector_report import publish, table

from hybridkv_checks import Row, load_suite
from hybridkv_checks.sweep import statistics
from hybridkv_checks.sweep.accuracy import PairedCounts, rule_on_accuracy
from hybridkv_checks.sweep.options import DEFAULT_MARGIN

QUESTIONS = 1319
FLIPPING = 0.10
SHELL_BAND = 0.05


def draw(rng: np.random.Generator, row: Row, drop: float) -> PairedCounts:
    """Unsteady questions are a coin toss in each arm. The fault loses steady ones."""
    unsteady = round(2 * (FLIPPING - drop) * QUESTIONS)
    steady = round((row.expected or 0) * QUESTIONS - unsteady / 2)
    both, lost, gained, _ = map(int, rng.multinomial(unsteady, [0.25] * 4))
    broken = int(rng.binomial(steady, drop * QUESTIONS / steady))
    return PairedCounts(
        questions=QUESTIONS,
        right=steady + both + lost,
        lost=lost + broken,
        gained=gained,
        expected=row.expected,
        band=row.band,
    )


def simulate(rows: Sequence[Row], drop: float, trials: int) -> list[str]:
    """The first row has the drop. No two rows share a baseline, the worst case for false alarms."""
    rng = np.random.default_rng(0)
    gate = shell = confirmed = 0
    for _ in range(trials):
        tallies = [draw(rng, row, (drop if row is rows[0] else 0)) for row in rows]
        rulings = rule_on_accuracy(tallies, DEFAULT_MARGIN)
        gate += any(ruling.status == "fail" for ruling in rulings)
        confirmed += rulings[0].status == "confirmed"
        shell += any(
            abs((t.right - t.lost + t.gained) / QUESTIONS - (t.expected or 0)) > SHELL_BAND
            for t in tallies
        )

    def share(count: int) -> str:
        low, high = statistics.score_interval(count, trials)
        return f"{count / trials:.1%} ({low:.1%} to {high:.1%})"

    return [share(gate), share(shell), f"{confirmed / trials:.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=5000)
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    # They are pure, and the same counts come up again and again.
    for name in ("drop_p_value", "score_interval", "difference_interval", "smallest_visible_drop"):
        setattr(statistics, name, cache(getattr(statistics, name)))

    rows = load_suite("hybrid-ssm").rows
    cases = {
        "Eight healthy rows": (rows, 0.0),
        "One healthy row": (rows[:1], 0.0),
        "One row, 1 point down": (rows[:1], 0.01),
        "One row, 2 points down": (rows[:1], 0.02),
        "One row, 3 points down": (rows[:1], 0.03),
        "One row, 5 points down": (rows[:1], 0.05),
        "Eight rows, one 3 points down": (rows, 0.03),
    }
    publish(
        options.out,
        "The accuracy gate, simulated",
        f"Each line is {options.trials:,} seeded sweeps of {QUESTIONS:,} questions, judged by the "
        f"gate's own code. In every row {FLIPPING:.0%} of the answers flip between the two arms, "
        "those that a fault loses included. The rows have the expected scores and bands of "
        "`--hybrid-ssm`, and a healthy engine's mean score is the expected one. No engine runs, so "
        "transfer, state and drafts take no part. The brackets hold 95% intervals.",
        table(
            ["Sweep", "The gate fails it", "The ±0.05 rule fails it", "First row confirmed"],
            [[name, *simulate(*case, options.trials)] for name, case in cases.items()],
        ),
    )


if __name__ == "__main__":
    main()
