"""Whether engines that each answer also fit together."""

from collections.abc import Mapping

from hybridkv.launch.attach import Attached
from hybridkv.launch.connector_table import CARRIERS, carrier, connector_name, extra_of
from hybridkv.launch.engine import DRAFTS_FLAG
from hybridkv.launch.flags import Flags
from hybridkv.probe.facts import EngineFacts
from hybridkv_checks.doctor.outcome import Outcome
from hybridkv_checks.wording import listed

_TYPE_FLAGS = ("--dtype", "--kv-cache-dtype", "--mamba-ssm-cache-dtype", "--quantization")
_HASHED_BY_NIXL = ("--dtype", "--kv-cache-dtype")


def check_agreement(engines: Attached) -> Outcome:
    outcome = Outcome("agreement")
    names = engines.names()
    facts = {name: found for name in names if (found := engines.sightings[name].facts)}
    versions = {name: version for name in names if (version := engines.sightings[name].vllm)}
    carriers = {name: carrier(found.transfer) for name, found in facts.items()}
    connectors = {name: connector_name(carriers[name]) for name in facts}
    outcome.facts = {
        "engines": {
            name: {"url": e.url, "vllm": versions.get(name), "connector": connectors.get(name)}
            for name, e in engines.endpoints.items()
        }
    }
    compared = ["the served name"]
    compared += ["vLLM's version"] * (len(versions) == len(names))
    compared += ["the model", "the connector", "the cache's types"] * (len(facts) == len(names))
    outcome.summary = f"compared {listed(compared)}"
    if len(names) < 2:
        outcome.status, outcome.summary = "not-applicable", "there is one engine"

    decodes = [name for name in facts if engines.endpoints[name].role == "decode"]
    is_refused = any(
        connectors[name] in ("nixl", "nixl-push")
        and extra_of(carriers[name]).get("enforce_handshake_compat", True)
        for name in decodes
    )
    is_bundled = any(connectors[name].startswith("bundled") for name in decodes)
    if split := _split(versions):
        outcome.add(
            "error" if is_refused else "warning",
            f"The engines run different versions of vLLM: {split}.",
            "Run one version everywhere. NixlConnector refuses a peer of another.",
            code="versions-differ",
        )
    if split := _split(connectors):
        # A class of the user's own may well speak the other side's protocol.
        outcome.add(
            "error" if len(set(CARRIERS) & set(connectors.values())) > 1 else "warning",
            f"The engines run different connectors: {split}.",
            "Name the same one in each --kv-transfer-config.",
            code="connectors-differ",
        )
    # The connectors compare names as they are spelled. The ./ is the probe's own.
    models = {
        name: str(extra_of(carriers[name]).get("model_id") or found.model.removeprefix("./"))
        for name, found in facts.items()
    }
    if split := _split(models):
        outcome.add(
            "error" if is_refused or is_bundled else "warning",
            f"The engines have loaded different models: {split}.",
            "Give the same weights the same name or path. The bundled connector also takes one "
            "model_id for them.",
            code="settings-differ",
            flag="MODEL",
        )
    given = {name: Flags.of_words(found.flags) for name, found in facts.items()}
    for flag in _TYPE_FLAGS:
        is_hashed = is_refused and flag in _HASHED_BY_NIXL
        spelled = {name: str(given[name].value(flag)) for name in facts}
        meant = {name: _setting(given[name], flag) for name in facts}
        if (split := _split(spelled)) and (is_hashed or _split(meant)):
            outcome.add(
                "error" if is_bundled or is_hashed else "warning",
                f"The engines differ in {flag}: {split}.",
                "Give them the same: a connector moves bytes, and converts none.",
                code="settings-differ",
                flag=flag,
            )
    drafters = {n: _drafter(f) for n, f in facts.items() if f.drafts_from_hidden_states is not None}
    if is_refused and (split := _split(drafters)):
        outcome.add(
            "error",
            f"The engines differ in a drafter that reads the model's hidden states: {split}.",
            f"Give them the same method and model in {DRAFTS_FLAG}. "
            "NixlConnector refuses any other.",
            code="settings-differ",
            flag=DRAFTS_FLAG,
        )
    return outcome


def _drafter(facts: EngineFacts) -> str:
    if not facts.drafts_from_hidden_states:
        return "none"
    method = Flags.of_words(facts.flags).json_object(DRAFTS_FLAG).get("method")
    return f"{method} {(facts.draft_model or '').removeprefix('./')}".strip()


def _setting(flags: Flags, flag: str) -> str:
    value = flags.value(flag)
    return str(flags.value("--dtype") if value == "auto" else value)


def _split(values: Mapping[str, str]) -> str:
    """Who has which value, or nothing if all have the same."""
    holders: dict[str, list[str]] = {}
    for name, value in values.items():
        holders.setdefault(value, []).append(name)
    parts = [f"{value} on {listed(names)}" for value, names in holders.items()]
    return "; ".join(parts) if len(parts) > 1 else ""
