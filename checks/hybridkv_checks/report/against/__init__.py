"""Judges a report beside an earlier one, so that only new findings fail."""

from hybridkv_checks.report.against.baseline import Baseline, load_baseline
from hybridkv_checks.report.against.judge import judge_against

__all__ = ["Baseline", "judge_against", "load_baseline"]
