"""A report of each command, made by the real judges from made-up evidence."""

import msgspec

from hybridkv.faults import FAULTS
from hybridkv.probe.tables.records import Edit
from hybridkv.state.diff import Differ
from hybridkv_checks import Check, Finding
from hybridkv_checks.compare.evidence import Comparison, RequestEvidence, RuleCheck
from hybridkv_checks.compare.ledger import OVER_HTTP, Ledger
from hybridkv_checks.compare.logprobs import judge_outputs
from hybridkv_checks.report import sweep_results as results
from hybridkv_checks.report.builder import ReportBuilder
from hybridkv_checks.selftest.outcomes import Outcomes
from tests.layout.support import made_up_plan, report_of
from tests.state.pools import Layout, damaged, healthy
from tests.tables.engine_model import WINDOW, PaperEngine

HOSTILE = (
    "</pre></td></failure><script>document.title='run'</script><img src=x.png> ]]> &amp; \"'"
    " [red]r[/red] :fire: **b** `c` | [a](b) ~~s~~ $m$ www.a.test \\ {{ 7 * 7 }}"
    " \x1b[2J\x00\x07\r\x9b\u202e\udc80 é\n# h\n```\n- end"
)
SHOWN = HOSTILE.replace("\x1b[2J\x00\x07\r\x9b\u202e\udc80", r"\x1b[2J\x00\x07\r\x9b\u202e\udc80")
ENVIRONMENT = {
    "model": "toy:granite",
    "toy": True,
    "connector": "nixl",
    "device": "cpu",
    "vllm": "0.35.0",
    "vllm_tested": True,
    "prefill": {"tp": 1, "flags": []},
    "decode": {"tp": 2, "flags": ["--block-size", "32", "--enforce-eager"]},
}


def compared(*places):
    """Each place is a part and an index into it, and is made wrong."""

    def change(truth):
        for part, *index in places:
            truth[part][tuple(index)].neg_()

    diff = Differ(healthy(), damaged(change, layout=Layout(tp=2))).diff()
    return Comparison(rule="exact", diff=diff)


SAME = compared()


def request(tokens=10, **changes):
    fields = {"number": 1, "label": "test", "prefilled": tokens - 1, "first_query": tokens - 1}
    fields |= {"transfer": SAME, "recompute": SAME, "continuation": SAME, "computed": SAME}
    fields |= dict.fromkeys(("restored", "kept"), RuleCheck(bytes_compared=1))
    fields["outputs"] = judge_outputs([0.0], 1e-3)
    return RequestEvidence(prompt_tokens=tokens, **fields | changes)


def transfer(*requests, gaps=(), evidence=None, **environment):
    ledger = Ledger()
    for number, each in enumerate(requests, 1):
        ledger.add(msgspec.structs.replace(each, number=number))
    gaps = [msgspec.structs.replace(gap, gap=True) for gap in gaps]
    return ledger.report(ENVIRONMENT | environment, evidence or {}, gaps)


def answered(moved="pass", error=0.0, limit=1e-3, **changes):
    """A request as HTTP alone shows it."""
    fields = {"number": 1, "label": "test", "prompt_tokens": 9, "prefilled": 0, "counted": moved}
    fields |= {"outputs": judge_outputs([0.0, error], limit), "logprob_error": error}
    return RequestEvidence(**fields | changes)


def over_http(*requests, remarks=()):
    ledger = Ledger(OVER_HTTP)
    for each in requests:
        ledger.add(each)
    return ledger.report({}, {}, remarks)


def scan(*groups, column=2, name="a"):
    """With the null block in a live column of each of `groups`."""
    engine = PaperEngine().exercise()
    engine.admit(name := f"{name}!")
    engine.step(**{name: 100})
    _, forward = engine.step(**{name: 1})
    for group in groups:
        length = len(engine.requests[name].owned[group])
        forward.tables[group].edits.append((0, Edit(length, [column], [0])))
    engine.release(name)
    return engine.report()


def layout():
    return report_of(made_up_plan(), made_up_plan(tp=2))


def selftest(*missed):
    outcomes, names = Outcomes(), ["success-wrong-bytes", "transfer-bypassed"]
    caught = [request(transfer=compared(("k", 0, 1, 0))), request(first_query=0, transfer=None)]
    for name, evidence in zip(names, caught, strict=True):
        fault = FAULTS[name]
        found = transfer(request() if name in missed else evidence)
        for finding in found.findings:
            finding.where["pattern"] = fault.pattern
        outcomes.add_planted(fault, found, firings=1, output_changed=False, guarded=None)
    outcomes.add_healthy("toy:granite", transfer(request()))
    return outcomes.report({"connectors": ["bundled"], "device": "cpu"}, names)


def row(name, status="confirmed", pair=0.76, answer="#### 17", ending="finished"):
    difference = pair - 0.77
    flip = results.Flip(
        question=4, lost=True, text="How many?", target="18", baseline="#### 18", pair=answer
    )
    accuracy = results.Accuracy(
        status=status,
        questions=1319,
        baseline=0.77,
        baseline_interval=(0.75, 0.79),
        pair=pair,
        pair_interval=(pair - 0.02, pair + 0.02),
        difference=difference,
        difference_interval=(difference - 0.015, difference + 0.015),
        margin=0.03,
        lost=70,
        gained=60,
        p_value=0.2,
        p_adjusted=0.4,
        smallest_visible_drop=0.02,
        expected=0.77,
        band=0.05,
        by_filter={},
        same_text=0.6,
        flips=[flip],
    )
    return results.RowResult(
        name=name,
        model="toy:granite",
        stands_in_for="real/granite",
        prefill_tp=1,
        decode_tp=1,
        connector="bundled",
        prefill_flags=[],
        decode_flags=[],
        verdict="fail" if status == "fail" else "pass",
        ending=ending,
        reason="",
        questions=1319,
        answered=1319,
        baseline_cached=0,
        seconds=1.0,
        accuracy=accuracy,
    )


def sweep(*rows, **evidence):
    checks, findings = [], []
    for each in rows:
        accuracy, name = each.accuracy, f"{each.name}: accuracy"
        status = {"confirmed": "pass", "unconfirmed": "not-checked"}.get(accuracy.status, "fail")
        checks.append(Check(name=name, status=status, summary="1,319 questions"))
        if status == "fail":
            measure = [accuracy.difference, *accuracy.difference_interval]
            where = {"row": each.name, "check": name, "measure": measure}
            findings.append(
                Finding(code="accuracy-drop", severity="error", message="A drop.", where=where)
            )
    evidence = {"rows": msgspec.to_builtins(rows), "task": "gsm8k"} | evidence
    return ReportBuilder(findings, checks, evidence).conclude(
        "sweep",
        environment={
            "matrix": "hybrid-ssm",
            "device": "cpu",
            "toy": True,
            "stand_ins": {"real/granite": "toy:granite"},
            "rows": {each.name: {"model": each.model} for each in rows},
        },
        passed="No row failed.",
    )


def hostile():
    """With that text wherever a user's or a model's can go."""
    finding = Finding(code="a", severity="error", message=HOSTILE, hint=HOSTILE, details=[HOSTILE])
    builder = ReportBuilder(
        findings=[finding],
        checks=[Check(name=HOSTILE, status="fail", summary=HOSTILE)],
        evidence=transfer(request(label=HOSTILE)).evidence,
    )
    return builder.conclude("verify-transfer", ENVIRONMENT | {"model": HOSTILE}, passed="")


def one_of_each():
    return {
        "verify-transfer": transfer(request(transfer=compared(("k", 1, 4), ("ssm", 2, 0, 0)))),
        "scan-tables": scan(WINDOW),
        "layout": layout(),
        "selftest": selftest("transfer-bypassed"),
        "sweep": sweep(row("a"), row("b", "unconfirmed"), row("c", "fail", 0.65, HOSTILE)),
        "hostile": hostile(),
    }
