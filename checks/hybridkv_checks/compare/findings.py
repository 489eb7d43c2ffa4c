"""Turns all the requests that share one fault into one finding."""

from dataclasses import dataclass, field, replace

from hybridkv.compat.known_bugs import PairFacts, Side, State, matches
from hybridkv.state.address import Part
from hybridkv_checks.compare.difference_map import WrongHeads, difference_map
from hybridkv_checks.compare.differences import (
    affected,
    difference_lines,
    difference_where,
    part_where,
    parts_by_rank,
)
from hybridkv_checks.compare.judge import RequestFault, comparisons
from hybridkv_checks.report.catalogue import CATALOGUE, Code
from hybridkv_checks.report.records import Finding
from hybridkv_checks.report.where import Where
from hybridkv_checks.wording import counted, listed

_SIDES: dict[Code, tuple[str, str]] = {
    "transfer-mismatch": ("P", "D"),
    "overwritten-after-arrival": ("P", "D"),
    "reported-before-arrival": ("P", "D"),
    "continuation-mismatch": ("D's own run", "the transferred request"),
    "engines-disagree": ("D's own run", "the transferred request"),
}


@dataclass
class FindingGroup:
    """Holds the first request with a fault in full, and a summary of all that had it."""

    first: RequestFault
    requests: int = 0
    lengths: set[int] = field(default_factory=set)
    parts: dict[Part, None] = field(default_factory=dict)
    wrong_heads: WrongHeads = field(default_factory=WrongHeads)

    def add(self, fault: RequestFault) -> None:
        for name, comparison in comparisons(fault.evidence).items():
            self.wrong_heads.add(name, comparison.diff)
        self.requests += 1
        self.lengths.add(fault.evidence.prompt_tokens)
        if fault.code == self.first.code:
            self.parts |= dict.fromkeys(fault.parts)

    def finding(
        self,
        *,
        all_requests: int | None,
        failed_loads: int,
        compared_all: bool,
        decode: Side | None = None,
    ) -> Finding:
        """Without `all_requests`, it does not say how many the fault struck."""
        fault, evidence = self.first, self.first.evidence
        where: Where = {"request": evidence.number, "prompt_tokens": evidence.prompt_tokens}
        details = [f"Request {evidence.number} ({evidence.label}) had {self._account()}."]
        if fault.comparison:
            difference = fault.comparison.diff.differences[0]
            where |= difference_where(difference) | {"rule": fault.comparison.rule}
            where["map"] = difference_map(fault.comparison.diff)
            details += difference_lines(difference, *_SIDES.get(fault.code, ("P's rerun", "D")))
        elif fault.code == "live-entry-null":
            where |= evidence.null_entries[0].where()
            details.append(f"First in {evidence.null_entries[0].text()}.")
            if evidence.transfer and not evidence.transfer.diff.differences:
                details.append("Every byte that moved is right.")
        elif fault.parts:
            where |= part_where(fault.parts[0])
            details.append(f"First in {fault.parts[0].layer}.")
        if evidence.replicas:
            where["prefill_replica"], where["decode_replica"] = evidence.replicas
            details.append("It went from replica {} of P to {} of D.".format(*evidence.replicas))
        if evidence.refusal_cause:
            where["cause"] = evidence.refusal_cause
        if evidence.logprob_error:
            token = "the same" if evidence.same_token else "another"
            details.append(
                f"D's logprobs are off by {evidence.logprob_error:.2g}, with {token} greedy token."
            )
        if all_requests is not None:
            details.append(
                f"It struck {self.requests:,} of {counted(all_requests, 'request')}, "
                f"with prompts of {listed(sorted(self.lengths))} tokens."
            )
        where |= {"lengths": sorted(self.lengths), "affected": affected(self.parts)}
        where["wrong_heads"] = self.wrong_heads.entries()
        return Finding.of(
            fault.code,
            self._message(failed_loads, compared_all),
            self._hint(decode or Side()),
            level="error",
            where=where,
            details=details,
        )

    def _hint(self, decode: Side) -> str:
        # A bug that needs no connector explains the fault only if it explains every length.
        state = State(recurrent=any(part.is_recurrent for part in self.parts))
        facts = PairFacts(prefill=decode, decode=decode, state=state)
        found = [matches(replace(facts, prompt_lengths=[length])) for length in self.lengths]
        for match in found[0]:
            if match.bug.finding == self.first.code and all(match in each for each in found):
                return f"This is no fault of the transfer. {match.text} {match.bug.advice}"
        return CATALOGUE[self.first.code].hint

    def _account(self) -> str:
        evidence = self.first.evidence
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
