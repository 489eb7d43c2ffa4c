"""Reads the files that the first release (commit a725531) wrote, through public names only.

`python tests/released/results.py` prints results.json, when it is run on the released code.
The files came from these commands, with `python -m tests.sweep.sums sums` for the data:

    hybridkv verify-transfer toy:falcon-h1 --connector nixl --decode-tp 2 --lengths 2,9 --save
    hybridkv scan-tables toy:nemotron-h --plant resume-column --requests 16 --save
    hybridkv sweep --model toy:granite --limit 4 --max-tokens 8 --data sums
"""

import json
from dataclasses import asdict
from pathlib import Path

from hybridkv_checks import diff_captures, judge_against, load_matrix, load_report, scan_trace

FILES = Path(__file__).with_name("files")


def outcome(report):
    """Leaves out the wording, which may change, and the environment, which names the machine."""
    fields = json.loads(report.to_json())
    kept = ("code", "severity", "where", "gap", "standing")
    return {
        "verdict": fields["verdict"],
        "checks": [[check["name"], check["status"]] for check in fields["checks"]],
        "findings": [{key: found.get(key) for key in kept} for found in fields["findings"]],
        "evidence": fields["evidence"],
    }


def diffed(stage):
    captures = [FILES / f"transfer/0002-{name}.safetensors" for name in ("prefill", stage)]
    result = outcome(diff_captures(*captures))
    return json.loads(json.dumps(result).replace(f"{FILES}/", ""))


def against_itself(command):
    path = FILES / command / "report.json"
    result = outcome(judge_against(load_report(path), path))
    findings = [[found["code"], found["standing"]] for found in result["findings"]]
    return {"verdict": result["verdict"], "findings": findings}


READERS = {
    "captures that differ": lambda: diffed("arrived"),
    "captures that match": lambda: diffed("recomputed"),
    "trace": lambda: outcome(scan_trace(FILES / "scan/tables.trace")),
    "transfer report against itself": lambda: against_itself("transfer"),
    "scan report against itself": lambda: against_itself("scan"),
    "matrix": lambda: json.loads(json.dumps(asdict(load_matrix(FILES / "matrix.toml")))),
}

if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(read())}" for name, read in READERS.items())
    print("{", ",\n".join(lines), "}", sep="\n")
