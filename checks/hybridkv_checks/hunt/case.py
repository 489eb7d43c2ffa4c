"""A case is a set-up and a script that show one fault. It may come from a stranger."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
import xxhash

from hybridkv.connector_table import CONNECTORS, NO_OFFLOADER, OFFLOAD_SUFFIX
from hybridkv.errors import UsageError
from hybridkv.launch.planning.flags import Flags
from hybridkv.launch.planning.models import TOY_PREFIX
from hybridkv.toys import TOY_NAMES
from hybridkv.toys.drafters import DRAFTER_NAMES
from hybridkv_checks.hunt.script import MOST_TOKENS, Record, Script
from hybridkv_checks.hunt.setups import Setup
from hybridkv_checks.report.records import Finding
from hybridkv_checks.text_files import read_text
from hybridkv_checks.wording import listed

VERSION = 1
_MOST_BYTES = 1 << 20
_MOST_REQUESTS = 512
_TRIES_OF_A_RACE = 3
_DEATHS, _LAST_WORDS = ("engine-died", "start-crashed"), 6
_TYPE = "auto|float32|float16|bfloat16|half|float|fp8|fp8_e4m3|fp8_e5m2"
_SWITCH = ""
# With these values, a flag names no code, file or host, and asks for no great amount of memory.
_HARMLESS = {
    "--enable-prefix-caching": _SWITCH,
    "--async-scheduling": _SWITCH,
    "--enforce-eager": _SWITCH,
    "--enable-chunked-prefill": _SWITCH,
    "--enable-mamba-shared-prefix-checkpoint": _SWITCH,
    "--enable-hybrid-kv-cache-manager": _SWITCH,
    "--block-size": r"\d{1,4}",
    "--prefix-match-unit": r"\d{1,4}",
    "--tensor-parallel-size": "[1-8]",
    "--max-num-seqs": r"\d{1,3}",
    "--max-model-len": r"\d{1,5}",
    "--max-num-batched-tokens": r"\d{1,5}",
    "--long-prefill-token-threshold": r"\d{1,5}",
    "--prefix-cache-retention-interval": r"None|\d{1,6}",
    "--num-gpu-blocks-override": r"\d{1,4}",
    "--dtype": _TYPE,
    "--kv-cache-dtype": _TYPE,
    "--mamba-cache-dtype": _TYPE,
    "--mamba-ssm-cache-dtype": _TYPE,
    "--mamba-cache-mode": "none|align|all",
    "--speculative-config.method": "mtp",
    "--speculative-config.model": "|".join(TOY_PREFIX + name for name in DRAFTER_NAMES),
    "--speculative-config.num_speculative_tokens": r"\d",
    "--kv-transfer-config.kv_connector_extra_config.bidirectional_kv_xfer": "true|false",
}


class Scan(Record, frozen=True, kw_only=True):
    """These are the options of `scan-tables`, which has a workload of its own."""

    seed: Annotated[int, msgspec.Meta(ge=0, le=1 << 32)]
    requests: Annotated[int, msgspec.Meta(ge=1, le=_MOST_REQUESTS)]


class Case(Record, frozen=True, kw_only=True):
    """It has either a `script` or a `scan`."""

    version: int
    setup: Setup
    script: Script | None = None
    scan: Scan | None = None
    code: str
    message: str
    part: str = ""
    known_bug: str = ""
    paths: tuple[str, ...] = ()
    """The request that failed took these when it was first seen, and at each step of shrinking."""
    vllm: str
    is_confirmed: bool = False
    """It failed again on fresh engines."""

    @property
    def traffic(self) -> Script | Scan:
        traffic = self.script or self.scan
        assert traffic
        return traffic

    @property
    def tries(self) -> int:
        return _TRIES_OF_A_RACE if self.script and self.script.is_timed else 1

    @property
    def name(self) -> str:
        digest = xxhash.xxh3_64_hexdigest(msgspec.json.encode([self.setup, self.traffic]))
        return f"{re.sub('[^a-z0-9-]', '', self.known_bug or self.code)[:40]}-{digest[:8]}"

    def to_json(self) -> str:
        return msgspec.json.format(msgspec.json.encode(self)).decode() + "\n"

    def explains(self, other: "Case") -> bool:
        """Says whether `other` has all that this case needs, and goes wrong in the same way."""
        has_its_paths = bool(self.known_bug) or set(self.paths) <= set(other.paths)
        has_its_error = self._last_words() == other._last_words()
        return has_its_paths and has_its_error and self.is_shown_by(other)

    def is_shown_by(self, other: "Case") -> bool:
        """Says whether `other` goes wrong in the same way, and has this set-up's features."""
        if self.known_bug or other.known_bug:
            return self.known_bug == other.known_bug
        is_alike = self.code == other.code or (self.part and self.part == other.part)
        # An engine that is killed logs nothing, and its last error may be an earlier request's.
        ours, theirs = self._last_words(), other._last_words()
        is_alike = is_alike and (ours == theirs or not (ours and theirs))
        return bool(is_alike) and self.setup.features() <= other.setup.features()

    def _last_words(self) -> list[str]:
        """Returns how a dead engine's error began. Words with digits differ from run to run."""
        words = self.message.partition(": ")[2].split() if self.code in _DEATHS else []
        return [word for word in words if not re.search(r"\d", word)][:_LAST_WORDS]


def case_of(
    setup: Setup, traffic: Script | Scan, finding: Finding, vllm: str, paths: Collection[str] = ()
) -> Case:
    return Case(
        version=VERSION,
        setup=setup,
        script=traffic if isinstance(traffic, Script) else None,
        scan=traffic if isinstance(traffic, Scan) else None,
        code=finding.code,
        message=finding.message,
        part=finding.where.get("part", "").partition(".")[0],
        known_bug=next(iter(finding.where.get("known_bugs", ())), ""),
        paths=tuple(sorted(paths)),
        vllm=vllm,
    )


def read_versioned(path: Path, kind: Any, version: int, what: str, most_bytes: int) -> Any:
    text = read_text(path, most_bytes)
    try:
        fields = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        found = msgspec.json.decode(fields.get("version", b"null"), type=int | None)
        if found is None:
            raise UsageError(f"{path} is not {what}: it has no `version`.")
        if found != version:
            raise UsageError(f"{path} has version {found}, and this release reads {version}.")
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"{path} is cut off, or is not {what}: {error}.") from None


def load_case(path: Path, trusted: Collection[str] = ()) -> Case:
    """Refuses a case that names any code or file which is not `trusted`."""
    case: Case = read_versioned(path, Case, VERSION, "a case", _MOST_BYTES)
    if flaw := next(_flaws(case), None):
        raise UsageError(f"{path} cannot be replayed: {flaw}.")
    if refused := [name for name in needs_trust(case.setup) if name not in trusted]:
        raise UsageError(
            f"{path} names what could load code or files: {listed(refused, len(refused))}.",
            "Read the case. If you trust it, give --trust NAME for each of those.",
        )
    return case


def needs_trust(setup: Setup) -> list[str]:
    names = [] if setup.model.startswith(TOY_PREFIX) else [setup.model]
    # LMCache's connector is another package's code, and connects to a server.
    ours = {NO_OFFLOADER, *CONNECTORS} - {"lmcache"}
    names += [] if setup.connector.removesuffix(OFFLOAD_SUFFIX) in ours else [setup.connector]
    for words in (setup.flags, setup.prefill_flags, setup.decode_flags):
        for flag in Flags.of_words(words, "the case's flags"):
            values = _HARMLESS.get(flag.setting)
            if values is None or not re.fullmatch(values, " ".join(flag.values), re.ASCII):
                names.append(flag.name)
    return list(dict.fromkeys(names))


def _flaws(case: Case) -> Iterator[str]:
    if (case.script is None) == (case.scan is None):
        yield "it must have either `script` or `scan`"
    model = case.setup.model
    if model.startswith(TOY_PREFIX) and model.removeprefix(TOY_PREFIX) not in TOY_NAMES:
        yield f"this release has no {model}"
    if script := case.script:
        if len(script.turns) > _MOST_REQUESTS or script.tokens > MOST_TOKENS:
            yield f"it has more than {_MOST_REQUESTS} requests or {MOST_TOKENS:,} tokens"
        if script.needs_one_engine and not case.setup.one_engine:
            yield "only one engine alone can be made to evict, or to abort a load or a store"
        yield from script.flaws()
