"""Checks whether engines that each answer also fit together."""

import itertools
from collections.abc import Mapping
from dataclasses import replace

from hybridkv.client.attach import Attached
from hybridkv.compat.known_bugs import Match, PairFacts, Side, matches
from hybridkv.connector_table import CARRIERS, carrier, connector_name, extra_of
from hybridkv.launch.planning.engine import DRAFTS_FLAG, TP_FLAG
from hybridkv.launch.planning.flags import Flags
from hybridkv.probe.facts import EngineFacts
from hybridkv_checks.report.builder import CheckBuilder
from hybridkv_checks.report.catalogue import Code, Level
from hybridkv_checks.wording import listed

_TYPE_FLAGS = ("--dtype", "--kv-cache-dtype", "--mamba-ssm-cache-dtype", "--quantization")


def check_agreement(engines: Attached) -> CheckBuilder:
    outcome = CheckBuilder("agreement")
    names = engines.names()
    facts = {name: found for name in names if (found := engines.info[name].facts)}
    versions = {name: version for name in names if (version := engines.info[name].vllm)}
    carriers = {name: carrier(found.transfer) for name, found in facts.items()}
    connectors = {name: connector_name(carriers[name]) for name in facts}
    outcome.evidence = {
        "engines": {
            name: {"url": e.url, "vllm": versions.get(name), "connector": connectors.get(name)}
            for name, e in engines.endpoints.items()
        }
    }
    compared = ["the served name"]
    if len(versions) == len(names):
        compared.append("vLLM's version")
    if len(facts) == len(names):
        compared += ["the model", "the connector", "the cache's types"]
    outcome.summary = f"compared {listed(compared)}"
    if len(names) < 2:
        outcome.status, outcome.summary = "not-applicable", "there is one engine"

    decodes = [name for name in facts if engines.endpoints[name].role == "decode"]
    is_bundled = any(connectors[name].startswith("bundled") for name in decodes)
    if split := _split(versions):
        _add_difference(
            outcome,
            f"The engines run different versions of vLLM: {split}.",
            "Run one version everywhere.",
            _refusal(engines, {name: Side(vllm=version) for name, version in versions.items()}),
            code="versions-differ",
        )
    if split := _split(connectors):
        # A class of the user's own may well speak the other side's protocol.
        are_known = len(set(CARRIERS) & set(connectors.values())) > 1
        outcome.add(
            "connectors-differ",
            f"The engines run different connectors: {split}.",
            level="error" if are_known else "warning",
        )
    # The connectors compare names as they are spelled. The ./ is the probe's own.
    models = {
        name: str(extra_of(carriers[name]).get("model_id") or found.model.removeprefix("./"))
        for name, found in facts.items()
    }
    # The bundled connector compares the weights themselves, and of names only a model_id.
    ids = {name: str(extra_of(carriers[name]).get("model_id")) for name in facts}
    if split := _split(models):
        _add_difference(
            outcome,
            f"The engines have loaded different models: {split}.",
            "Give the same weights the same name or path. The bundled connector needs only "
            "equal weights, and an equal model_id if one is set.",
            _refusal(engines, _having("MODEL", models)),
            is_error=is_bundled and bool(_split(ids)),
            code="settings-differ",
            flag="MODEL",
        )
    given = {name: Flags.of_words(found.flags) for name, found in facts.items()}
    for flag in _TYPE_FLAGS:
        spelled = {name: str(given[name].value(flag)) for name in facts}
        meant = {name: _setting(given[name], flag) for name in facts}
        refusal = _refusal(engines, _having(flag, spelled))
        if (split := _split(spelled)) and (refusal or _split(meant)):
            _add_difference(
                outcome,
                f"The engines differ in {flag}: {split}.",
                "Give them the same: a connector moves bytes, and converts none.",
                refusal,
                is_error=is_bundled,
                code="settings-differ",
                flag=flag,
            )
    drafters = {name: _drafter(found) for name, found in facts.items()}
    if refusal := _refusal(engines, _having(DRAFTS_FLAG, drafters)):
        _add_difference(
            outcome,
            "The engines differ in a drafter that reads the model's hidden states: "
            f"{_split(drafters)}.",
            f"Give them the same method and model in {DRAFTS_FLAG}.",
            refusal,
            code="settings-differ",
            flag=DRAFTS_FLAG,
        )
    sizes = {name: str(found.tp) for name, found in facts.items()}
    if refusal := _refusal(engines, {name: Side(tp=found.tp) for name, found in facts.items()}):
        _add_difference(
            outcome,
            f"The engines differ in TP: {_split(sizes)}.",
            refusal.bug.advice,
            refusal,
            code="settings-differ",
            flag=TP_FLAG,
        )
    return outcome


def _having(setting: str, values: Mapping[str, str]) -> dict[str, Side]:
    return {name: Side(settings={setting: value}) for name, value in values.items()}


def _refusal(engines: Attached, sides: Mapping[str, Side]) -> Match | None:
    """Returns the known limit by which some D's connector refuses a P, going by `sides`."""
    routes = itertools.product(engines.names("prefill"), engines.names("decode"))
    for prefill, decode in routes:
        facts = engines.info[decode].facts
        if facts is None or prefill not in sides or decode not in sides:
            continue
        member = carrier(facts.transfer)
        checks_hash = bool(extra_of(member).get("enforce_handshake_compat", True))
        pair = PairFacts(
            # With D's version on both sides, unequal versions are no cause of any other finding.
            prefill=replace(sides[prefill], vllm=sides[prefill].vllm or facts.vllm),
            decode=replace(
                sides[decode], vllm=sides[decode].vllm or facts.vllm, checks_hash=checks_hash
            ),
            connectors=[connector_name(member)],
        )
        if found := matches(pair):
            return found[0]
    return None


def _add_difference(
    outcome: CheckBuilder,
    message: str,
    hint: str,
    refusal: Match | None,
    *,
    is_error: bool = False,
    code: Code,
    flag: str | None = None,
) -> None:
    """A refusal that this vLLM may have lifted is no error, and still withholds the pass."""
    level: Level = "warning"
    if is_error or (refusal and refusal.is_certain):
        level = "error"
    elif refusal:
        level = "gap"
    outcome.add(
        code,
        message,
        hint,
        level=level,
        where={"flag": flag} if flag else {},
        details=[refusal.text] if refusal else [],
    )


def _drafter(facts: EngineFacts) -> str:
    if not facts.drafts_from_hidden_states:
        return "none"
    method = Flags.of_words(facts.flags).json_object(DRAFTS_FLAG).get("method")
    return f"{method} {(facts.draft_model or '').removeprefix('./')}".strip()


def _setting(flags: Flags, flag: str) -> str:
    value = flags.value(flag)
    return str(flags.value("--dtype") if value == "auto" else value)


def _split(values: Mapping[str, str]) -> str:
    """Says which engines have which value. The text is empty if all have the same."""
    holders: dict[str, list[str]] = {}
    for name, value in values.items():
        holders.setdefault(value, []).append(name)
    parts = [f"{value} on {listed(names)}" for value, names in holders.items()]
    return "; ".join(parts) if len(parts) > 1 else ""
