"""Asks a pair that has no probe, where D's own counts prove the transfer."""

import secrets
from collections.abc import Sequence
from typing import Any

from hybridkv.client.completion import cached_tokens
from hybridkv.launch import Attached
from hybridkv_checks.compare.counters import Counters, judge_reply, probe_absent
from hybridkv_checks.report.records import Finding
from hybridkv_checks.sweep.arm import Arm
from hybridkv_checks.sweep.eval_task import Question
from hybridkv_checks.sweep.journal import Answer, Remark
from hybridkv_checks.sweep.sender import Sender
from hybridkv_checks.wording import counted, listed


class UnprobedArm(Arm):
    """Questions go in waves, and the counters are read between them."""

    def __init__(self, sender: Sender, engines: Attached, **options: Any) -> None:
        super().__init__(sender, **options)
        self._engines = engines
        decodes = [sender.clients[name] for name in engines.names("decode")]
        self._counters = Counters(decodes, sender.has_router)
        self._wave: list[Answer] = []
        self._lengths: dict[int, int] = {}

    def _prepare(self, questions: Sequence[Question]) -> None:
        engines = self._engines
        limits = [seen.models.get(engines.served_model_name) for seen in engines.info.values()]
        if limit := min(filter(None, limits), default=None):
            self._longest(questions, limit)
        remark = probe_absent(listed(engines.without_probe), accepted=engines.http_only)
        self._journal.add([Remark(finding=remark)])
        self._run_scenario()

    def ask_all(self, questions: Sequence[Question]) -> None:
        self._prepare(questions)
        # In a larger wave, the last tokens alone would add up to a request that did not move.
        size = min(self._concurrency, 2 * max(self._counters.block_sizes))
        for start in range(0, len(questions), size):
            before, self._wave, self._lengths = self._counters.read(), [], {}
            self._ask_together(questions[start : start + size])
            if self._should_stop():
                return
            wave = [answer for answer in self._wave if answer.error is None]
            if any(answer.moved == "not-checked" for answer in wave):
                moved = self._counters.judge_since(before, [*self._lengths.values()])
                for answer in wave:
                    answer.moved = moved
            for answer in wave:
                if answer.moved == "fail":
                    answer.finding = _bypassed(answer.question, len(wave))
            self._journal.add(self._wave)
            self._progress(f"{start + len(self._wave):,} of {len(questions):,} answered")

    def _record(self, answers: list[Answer]) -> None:
        self._wave += answers

    def _ask(self, question: Question) -> Answer:
        # With a salt each, all that D did not compute came from P.
        answer, reply = self._send(question, {"cache_salt": secrets.token_hex(8)})
        if isinstance(reply, dict):
            length = (reply.get("usage") or {}).get("prompt_tokens")
            length = length or self._sender.count_tokens(question.body["prompt"])
            self._lengths[question.number] = length
            # Behind a router, D reports P's count.
            if (cached := cached_tokens(reply)) is not None and not self._sender.has_router:
                answer.moved = judge_reply(cached, length, max(self._counters.block_sizes))
        return answer


def _bypassed(question: int, wave: int) -> Finding:
    return Finding.of(
        "transfer-bypassed",
        "D computed prompts itself, although P had the state that it lacked.",
        where={"request": question},
        details=[f"D's counters cannot tell apart the {counted(wave, 'request')} of one wave."],
    )
