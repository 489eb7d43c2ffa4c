"""Turns all the requests that share one fault into one finding."""

from collections.abc import Collection
from dataclasses import dataclass, field

from hybridkv.compat.known_bugs import Match
from hybridkv.state.address import Part
from hybridkv_checks.compare.difference_map import DifferingHeadSet, difference_map
from hybridkv_checks.compare.differences import (
    affected,
    difference_lines,
    difference_where,
    part_where,
    parts_by_rank,
    spans_where,
)
from hybridkv_checks.compare.evidence import ALONE, Breach
from hybridkv_checks.compare.judge import RequestFault, comparisons, rule_checks
from hybridkv_checks.report.catalogue import CATALOGUE, Code
from hybridkv_checks.report.known_bugs import under_known_bug
from hybridkv_checks.report.records import Finding
from hybridkv_checks.report.sizes import added_up, sizes_of
from hybridkv_checks.report.where import DamageSize, Where
from hybridkv_checks.wording import counted, listed, spanned

_SIDES: dict[Code, tuple[str, str]] = {
    "transfer-mismatch": ("P", "D"),
    "overwritten-after-arrival": ("P", "D"),
    "reported-before-arrival": ("P", "D"),
    "continuation-mismatch": ("D's own run", "the transferred request"),
    "engines-disagree": ("D's own run", "the transferred request"),
    "final-state-mismatch": ("D's own run", "the request"),
}
_RERUN_SIDES, _ALONE_SIDES = ("P's rerun", "D"), ("a run with no cache", "the request")
_ENGINES = {"prefill": "P", "decode": "D", ALONE: "the engine"}
_BEGINNINGS = {
    "load": "After a load, {} began",
    "hit": "After a cache hit, {} began",
    "offloader": "After a load from its offloader, {} began",
    "resumption": "After its preemption, {} resumed",
}
_CAUSES = {
    "stored-wrongly": " It was stored wrongly.",
    "loaded-wrongly": " It was loaded wrongly.",
    "other-tokens": " It was served for the wrong tokens.",
}
# These findings are about the state at D's first step.
_AT_FIRST_STEP = ("transfer-mismatch", "overwritten-after-arrival", "continuation-mismatch")


@dataclass
class FindingGroup:
    """Holds the first request with a fault in full, and a summary of all that had it."""

    first: RequestFault
    bug: Match | None = None
    """This is vLLM's known bug that explains every one of them."""
    requests: int = 0
    lengths: set[int] = field(default_factory=set)
    parts: dict[Part, None] = field(default_factory=dict)
    sizes: list[DamageSize] = field(default_factory=list)
    wrong_heads: DifferingHeadSet = field(default_factory=DifferingHeadSet)

    def add(self, fault: RequestFault) -> None:
        for name, comparison in comparisons(fault.evidence).items():
            self.wrong_heads.add(name, comparison.diff)
        for name, check in rule_checks(fault.evidence).items():
            for place in (place for breach in check.breaches for place in breach.places):
                self.wrong_heads.add_heads(name, place.part, place.heads)
        self.requests += 1
        self.lengths.add(fault.evidence.prompt_tokens)
        if fault.code == self.first.code:
            self.parts |= dict.fromkeys(fault.parts)
            if fault.comparison:
                self.sizes = added_up([*self.sizes, *sizes_of(fault.comparison.diff)])

    def finding(
        self,
        *,
        all_requests: int | None,
        failed_loads: int,
        compared_all: bool,
        allowed: Collection[str] = (),
    ) -> Finding:
        """Without `all_requests`, it does not say how many the fault struck."""
        fault, evidence = self.first, self.first.evidence
        where: Where = {"request": evidence.number, "prompt_tokens": evidence.prompt_tokens}
        details = [f"Request {evidence.number} ({evidence.label}) had {self._account()}."]
        if fault.comparison:
            difference = fault.comparison.diff.differences[0]
            where |= difference_where(difference) | {"rule": fault.comparison.rule}
            where["map"] = difference_map(fault.comparison.diff)
            sides = _ALONE_SIDES if evidence.alone_on else _SIDES.get(fault.code, _RERUN_SIDES)
            details += difference_lines(difference, *sides)
        elif fault.breach:
            where |= breach_where(fault.breach)
            details += breach_lines(fault.breach)
        elif fault.code == "live-entry-null":
            where |= evidence.null_entries[0].where()
            details.append(f"First in {evidence.null_entries[0].text()}.")
            if evidence.transfer and not evidence.transfer.diff.differences:
                details.append("Every byte that moved is right.")
        elif fault.parts:
            where |= part_where(fault.parts[0])
            details.append(f"First in {fault.parts[0].layer}.")
        if fault.code in _AT_FIRST_STEP:
            where["step"] = 1
        if evidence.alone_on:
            where["engine"] = evidence.alone_on
        if evidence.replicas:
            where["prefill_replica"], where["decode_replica"] = evidence.replicas
            details.append("It went from replica {} of P to {} of D.".format(*evidence.replicas))
        if evidence.refusal_cause:
            where["cause"] = evidence.refusal_cause
        if (outputs := evidence.outputs) and outputs.first_wrong is not None:
            where["answer_token"] = outputs.first_wrong
            since = f"From token {outputs.first_wrong + 1} of its {outputs.tokens} on"
            if outputs.step:
                where.setdefault("step", outputs.step)
                since += f", which its step {outputs.step} generated"
            details.append(
                f"{since}, the answer's logprobs are off by up to {evidence.logprob_error:.2g}, "
                f"where noise explains {outputs.limit:.2g}."
            )
        if all_requests is not None:
            details.append(
                f"It struck {self.requests:,} of {counted(all_requests, 'request')}, "
                f"whose prompts had these lengths: {listed(sorted(self.lengths))}."
            )
        where |= {"lengths": sorted(self.lengths), "affected": affected(self.parts)}
        where |= {"wrong_heads": self.wrong_heads.entries(), "sizes": self.sizes}
        message, hint = self._message(failed_loads, compared_all), CATALOGUE[fault.code].hint
        if evidence.counted:
            wording = CATALOGUE[fault.code].variants["no-probe"]
            message, hint = wording.message, wording.hint
            details += filter(None, [evidence.load_failure])
        finding = Finding.of(fault.code, message, hint, level="error", where=where, details=details)
        return under_known_bug(finding, self.bug, allowed)

    def _account(self) -> str:
        evidence = self.first.evidence
        if evidence.counted:
            return counted(evidence.prompt_tokens, "token")
        if evidence.alone_on:
            return (
                f"{counted(evidence.prompt_tokens, 'token')}: "
                f"{evidence.local_hit - evidence.offloaded:,} came from the prefix cache, and "
                f"{evidence.offloaded:,} from an offloader"
            )
        resumed = evidence.first_query
        start = "never ran it" if resumed is None else f"began at token {resumed:,}"
        return (
            f"{counted(evidence.prompt_tokens, 'token')}: "
            f"P computed {evidence.prefilled:,}, and D {start}"
        )

    def _message(self, failed_loads: int, compared_all: bool) -> str:
        fault, evidence = self.first, self.first.evidence
        parts = parts_by_rank(self.parts)
        silent = "" if failed_loads else ", and the connector reported no failed transfer"
        exact = fault.comparison is not None and fault.comparison.rule == "exact"
        rule = "byte for byte" if exact else "beyond the tolerance"
        match fault.code:
            case "live-entry-null":
                side = evidence.null_entries[0].side
                return f"{side}'s block table has the null block where the model reads live state."
            case "transfer-mismatch":
                rest = "all else" if compared_all else "all else that was compared"
                return f"D's state differs from P's in {parts}; {rest} is exact{silent}."
            case "kv-scales-differ":
                return f"D reads P's quantized bytes with other scales than P's: {parts}."
            case "restored-mismatch" | "state-changed":
                assert fault.breach is not None
                return breach_message(fault.breach, parts)
            case "final-state-mismatch":
                return (
                    f"The state that a request ended with differs, {rule}, from a run of the same "
                    f"tokens with no transfer and no cache: {parts}."
                )
            case "output-mismatch":
                return "An answer's logprobs differ from a run with no transfer and no cache."
            case "engines-disagree" if evidence.other_weights:
                return f"P and D have different weights: {listed(evidence.other_weights, 3)}."
            case "engines-disagree":
                layer = max(evidence.disagreement, key=evidence.disagreement.__getitem__)
                return (
                    "P and D compute different state from the same tokens, with no transfer: "
                    f"by {evidence.disagreement[layer]:.2g} of a head's largest value in {layer}."
                )
            case "reported-before-arrival":
                return f"The connector reported a load done before it had written {parts}."
            case "overwritten-after-arrival":
                return f"D received the right state, but it changed before D's first step: {parts}."
            case "state-step-count":
                return (
                    f"D resumed at token {evidence.first_query} from a recurrent state that had "
                    f"absorbed {counted(evidence.prefilled, 'token')}."
                )
            case "recompute-mismatch":
                return f"D's state differs, {rule}, from P computing it afresh: {parts}."
            case "continuation-mismatch":
                return f"D's first step differs, {rule}, from a run with no transfer: {parts}."
            case "load-failed":
                return f"A load failed. {evidence.load_failure}"
            case "transfer-bypassed":
                what = "part of the prompt" if evidence.moved else "the prompt"
                return f"D computed {what} itself, although P had the state that it lacked."
            case _:
                return f"The model's state holds NaN or infinity with no transfer too: {parts}."


def breach_message(breach: Breach, parts: str) -> str:
    engine = _ENGINES[breach.role]
    if breach.source:
        cause = _CAUSES[breach.origin.cause] if breach.origin else ""
        return (
            f"{_BEGINNINGS[breach.source].format(engine)} at token {breach.position:,} from state "
            f"that no engine computed for those tokens: {parts}.{cause}"
        )
    engine = engine[0].upper() + engine[1:]
    if breach.absorbed is not None:
        return (
            f"{engine}'s step {breach.step} began at token {breach.position:,} from a recurrent "
            f"state that had absorbed {counted(breach.absorbed, 'token')}."
        )
    return (
        f"{engine}'s step {breach.step} did not find the state as the request had left it: {parts}."
    )


def breach_where(breach: Breach) -> Where:
    part, heads, tokens = breach.places[0]
    spans = {"head": (heads[0], heads[-1] + 1)} | ({} if part.is_recurrent else {"token": tokens})
    place = part_where(part) | spans_where(spans)
    if breach.origin:
        place["cause"] = breach.origin.cause
    return place | {
        "side": _ENGINES[breach.role].removeprefix("the "),
        "step": breach.step,
        "rule": "exact",
    }


def breach_lines(breach: Breach) -> list[str]:
    part, heads, tokens = breach.places[0]
    within = "" if part.is_recurrent else f", within {spanned('token', tokens)}"
    lines = [
        f"First in {part.layer}, {part.name}, rank {part.rank}: "
        f"{spanned('head', (heads[0], heads[-1] + 1))}{within}."
    ]
    if breach.origin:
        lines.append(breach.origin.evidence)
    if breach.right_at is not None:
        lines.append(
            f"It was last seen in step {breach.right_at}, and step {breach.step} began at token "
            f"{breach.position:,}."
        )
    return lines
