"""Decides whether each kind of event really happened, by the engines' own counters where they
have one.
"""

from collections import Counter

from hybridkv_checks.report.builder import ReportBuilder
from hybridkv_checks.soak.records import Phase, SoakRecord, round_name
from hybridkv_checks.wording import counted, listed

# A connector may leave D the part of a prompt that fills no whole block.
_LEAST_SHARE_LOADED = 0.5
# Some streams are over before their abort arrives, but not most.
_LEAST_SHARE_ABORTED = 0.25
# A reply can come a moment before it is counted. A counter far behind cannot show aborts.
_LEAST_SHARE_COUNTED = 0.9
_VERIFY = "Run verify-transfer with the same options."
_MENDED = {
    "cut": "the link was healed",
    "kill": "P was started again",
    "updated": "both engines had the new weights",
}


def count_events(record: SoakRecord) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for each in record.rounds:
        if each.counters:
            counts.update(each.counters)
            counts.update(
                link_bytes=each.link_bytes,
                tokens_due=each.tokens_due,
                decode_answers=each.decode_answers,
                streams_left=each.streams_left,
                # Whatever D finished beyond the answers that were read was not aborted after all.
                streams_aborted=max(
                    each.streams_left
                    - max(each.counters["decode_finished"] - each.decode_answers, 0),
                    0,
                ),
            )
        if each.blow and each.phase != "updated":
            counts.update({f"{each.phase}s": 1, f"{each.phase}_struck": each.blow.struck})
            counts.update(packets_dropped=each.blow.packets_dropped)
    return dict(counts)


def judge_events(record: SoakRecord, builder: ReportBuilder) -> None:
    count = Counter(count_events(record))

    def expect(name: str, happened: bool, summary: str, hint: str) -> None:
        with builder.check(name, summary, done=happened) as check:
            # A run that was cut short has said so, and what it lacks follows from that.
            if not happened and record.ending is None:
                message = f"The run does not show what {name} do: {summary}."
                check.add("event-missing", message, hint)

    def each_struck(phase: Phase) -> bool:
        blows = [each.blow for each in record.rounds if each.phase == phase and each.blow]
        return bool(blows) and all(
            blow.held
            and blow.struck
            and blow.refilled
            and (blow.packets_dropped or phase == "kill")
            for blow in blows
        )

    calm = [each for each in record.rounds if each.counters]
    expect(
        "transfers",
        bool(calm)
        and all(
            each.link_bytes
            and each.counters["decode_tokens_loaded"] >= _LEAST_SHARE_LOADED * each.tokens_due > 0
            for each in calm
        ),
        f"D loaded {counted(count['decode_tokens_loaded'], 'token')}, where new prompts alone had "
        f"{count['tokens_due']:,}; P sent {count['link_bytes']:,} bytes",
        _VERIFY,
    )
    expect(
        "prefix hits",
        bool(count["prefill_tokens_hit"] and count["decode_tokens_hit"]),
        f"{count['prefill_tokens_hit']:,} tokens on P, {count['decode_tokens_hit']:,} on D",
        "Leave prefix caching on, and raise --pool-blocks.",
    )
    expect(
        "preemptions",
        count["decode_preemptions"] > 0,
        f"{count['prefill_preemptions']:,} on P, {count['decode_preemptions']:,} on D",
        "Lower --pool-blocks, or raise --concurrency.",
    )
    expect(
        "aborts",
        count["decode_finished"] >= _LEAST_SHARE_COUNTED * count["decode_answers"] > 0
        and count["streams_aborted"] >= _LEAST_SHARE_ABORTED * count["streams_left"] > 0,
        f"D ended at least {count['streams_aborted']:,} of "
        f"{counted(count['streams_left'], 'stream')} that their clients left",
        "D should abort a request whose connection closes.",
    )
    expect(
        "cuts",
        each_struck("cut"),
        f"{counted(count['cuts'], 'cut')} dropped {counted(count['packets_dropped'], 'packet')} "
        f"and struck {counted(count['cut_struck'], 'held transfer')}",
        "The connector may have a way to D that is not the link.",
    )
    expect(
        "kills",
        each_struck("kill"),
        f"{counted(count['kills'], 'kill')} struck {count['kill_struck']:,} held transfers",
        _VERIFY,
    )


def judge_recovery(record: SoakRecord, builder: ReportBuilder) -> None:
    blows = [(n, each, each.blow) for n, each in enumerate(record.rounds, 1) if each.blow]
    times = [
        f"{blow.recovery_seconds:g} s after "
        + ("the update" if each.phase == "updated" else f"a {each.phase}")
        for _, each, blow in blows
        if blow.recovery_seconds is not None
    ]
    summary = f"transfers worked again {listed(times)}" if times else "none was seen"
    with builder.check("recovery", summary, done=bool(blows)) as check:
        for number, each, blow in blows:
            if blow.gave_up:
                check.add(
                    "no-recovery",
                    f"No transfer worked after {round_name(number, each)}, though "
                    f"{_MENDED[each.phase]}.",
                    details=[it.message for it in each.incidents[-1:]],
                )
            elif blow.recovery_seconds is None:
                message = (
                    f"The run ended before the pair could recover from {round_name(number, each)}."
                )
                check.add("event-missing", message)
