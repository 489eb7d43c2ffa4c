"""Chooses set-ups so that features meet as soon as they can."""

import itertools
import random
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import msgspec

from hybridkv.compat.known_bugs import State
from hybridkv.connector_table import (
    DEFAULT_CONNECTOR,
    NO_OFFLOADER,
    OFFLOAD_SUFFIX,
    OFFLOADERS,
)
from hybridkv.errors import UsageError
from hybridkv.launch import PairConfig
from hybridkv.launch.planning.config import DEFAULT_STARTUP_TIMEOUT
from hybridkv.launch.planning.engine import SECRET_FLAGS
from hybridkv.launch.planning.flags import Flags
from hybridkv.launch.planning.models import SEEDED_PREFIXES, TOY_PREFIX, Model, find_model
from hybridkv.secrecy import refuse_secrets
from hybridkv.toys.drafters import DRAFTER_NAMES
from hybridkv_checks.hunt.script import Record

DEFAULT_MODELS = tuple(
    f"toy:{name}"
    for name in (
        *("nemotron-h", "qwen3.5", "gemma3", "falcon-h1", "granite"),
        *("gemma4", "lfm2", "mamba2", "deepseek-v3"),
    )
)
DEFAULT_CONNECTORS = ("nixl", "nixl-push", "bundled", NO_OFFLOADER, "offload", "simple-offload")
_CANDIDATES = 100
_USUAL_SETTINGS = 4
# Each further rank makes a launch and its steps slower by about this share.
_COST_OF_A_RANK = 0.5
_COST_OF_A_DEAD_END = 2
_UNEQUAL = "unequal"
# These settings change what state there is, or which way it goes. The others change its timing.
_STATE_SETTINGS = (_UNEQUAL, "--speculative-config", "--kv-transfer-config")
OF_STATE = 2.0
"""This is the weight of such a setting, where it meets a kind of state and a connector."""
# vLLM's classes of the other models hand no hidden states to EAGLE-3 or DFlash.
_TAKE_TOY_DRAFTERS = ("toy:nemotron-h", "toy:qwen3.5", "toy:qwen3", "toy:gemma4")
# A launch that hangs must not take the whole budget.
_SEEDED_STARTUP_SECONDS = 300.0
_BIDIRECTIONAL = "--kv-transfer-config.kv_connector_extra_config.bidirectional_kv_xfer=true"

Words = Annotated[
    tuple[Annotated[str, msgspec.Meta(max_length=4096)], ...], msgspec.Meta(max_length=128)
]
Tp = Annotated[int, msgspec.Meta(ge=1, le=8)]


class Setup(Record, frozen=True, kw_only=True):
    """With `one_engine`, `connector` is the offloader, and there is only decode."""

    model: str
    connector: str
    one_engine: bool = False
    prefill_tp: Tp = 1
    decode_tp: Tp = 1
    flags: Words = ()
    prefill_flags: Words = ()
    decode_flags: Words = ()

    def config(self, device: str, more_flags: Sequence[str] = ()) -> PairConfig:
        is_seeded = self.model.startswith(SEEDED_PREFIXES)
        return PairConfig(
            model=self.model,
            connector=DEFAULT_CONNECTOR if self.one_engine else self.connector,
            offloader=self.connector if self.one_engine else NO_OFFLOADER,
            one_engine=self.one_engine,
            prefill_tp=self.prefill_tp,
            decode_tp=self.decode_tp,
            vllm_args=(*self.flags, *more_flags),
            prefill_args=self.prefill_flags,
            decode_args=self.decode_flags,
            device=device,
            probe=True,
            startup_timeout=_SEEDED_STARTUP_SECONDS if is_seeded else DEFAULT_STARTUP_TIMEOUT,
            router=False,
        )

    def options(self) -> list[str]:
        """Returns the words that give this set-up to `verify-transfer` or `verify-cache`."""
        words = [self.model, "--connector", self.connector]
        sizes = {"--prefill-tp": self.prefill_tp, "--decode-tp": self.decode_tp}
        for option, size in ({"--tp": self.decode_tp} if self.one_engine else sizes).items():
            words += [option, str(size)] if size > 1 else []
        for role, own in (("prefill", self.prefill_flags), ("decode", self.decode_flags)):
            words += [f"--{role}-args={shlex.join(own)}"] if own else []
        return [*words, "--", *self.flags] if self.flags else words

    def features(self) -> set[str]:
        """Names all that sets it apart from the default, but for its model.

        Only a drafter counts with its value: a fault with two drafts and with three has one cause.
        """
        found = {f"connector {self.connector}", "one engine" if self.one_engine else "a pair"}
        found |= {f"P at TP {self.prefill_tp}"} if self.prefill_tp > 1 else set()
        found |= {f"D at TP {self.decode_tp}"} if self.decode_tp > 1 else set()
        for side, words in (("", self.flags), ("P", self.prefill_flags), ("D", self.decode_flags)):
            for flag in Flags.of_words(words):
                values = flag.values if flag.name.endswith((".method", ".model")) else ()
                found.add(" ".join((side, flag.name, *values)))
        return found


@dataclass(frozen=True)
class Space:
    """What the user leaves open. A flag in `pinned` is in every set-up, and is never varied."""

    models: Sequence[str]
    connectors: Sequence[str]
    pinned: Sequence[str]

    def check(self, device: str) -> None:
        """Refuses a model, connector or flag that no launch could take."""
        for flag, variable in SECRET_FLAGS.items():
            if flag in self._pinned:
                message = (
                    f"A case holds its flags and is meant to be shared, so it takes no {flag}."
                )
                raise UsageError(message, f"Export {variable}.")
        refuse_secrets(self._pinned.words())
        for model in self._models:
            for connector, one_engine in self._ways():
                Setup(model=model, connector=connector, one_engine=one_engine).config(device)

    def choose(self, rng: random.Random, met: Mapping[str, float]) -> Setup:
        """Returns a set-up whose features have seldom been together, by the counts in `met`."""

        def novelty(setup: Setup) -> float:
            meetings = self.meetings(setup).items()
            gain = sum(weight / (1 + met.get(name, 0)) ** 2 for name, weight in meetings)
            # Each further setting makes a refusal likelier, and a fault in one hides the others.
            gain /= 1 + (len(self._settings_of(setup)) / _USUAL_SETTINGS) ** 4 / 4
            gain /= 1 + _COST_OF_A_DEAD_END * met.get(self._dead_end(setup), 0)
            return gain / (1 + _COST_OF_A_RANK * (setup.prefill_tp + setup.decode_tp - 2))

        return max((self._draw(rng) for _ in range(_CANDIDATES)), key=novelty)

    def meetings(self, setup: Setup) -> dict[str, float]:
        """Names what comes together in a set-up, each with its weight.

        Most bugs lie where a kind of state, a connector and one setting meet.
        """
        state = State.of(self._models[setup.model].text_config(self._pinned))
        way = f"connector {setup.connector}"
        kind = "recurrent" if state.recurrent else "windows" if state.windows else "attention"
        settings = sorted(self._settings_of(setup))
        found = {f"{kind} & {way}": 3.0, f"{setup.model} & {way}": 1.0, setup.model: 1.5}
        for setting in settings:
            is_of_state = setting.startswith(_STATE_SETTINGS)
            found[f"{kind} & {way} & {setting}"] = OF_STATE if is_of_state else 0.5
            found[f"{setup.model} & {setting}"] = 1 if is_of_state else 0.25
        # Most connectors refuse unequal flags, so what those would meet is no reason for a launch.
        alike = (setting for setting in settings if not setting.startswith(f"{_UNEQUAL} --"))
        for two in itertools.combinations(alike, 2):
            is_of_state = any(setting.startswith(_STATE_SETTINGS) for setting in two)
            found[" & ".join((kind, *two))] = 0.6 if is_of_state else 0.1
        return found

    def credits(self, setup: Setup, *, has_run: bool) -> dict[str, float]:
        """Says how far each meeting counts as tried.

        What ends a set-up early is mostly a difference between P and D. That has then been tried,
        and the rest will soon be chosen again without it.
        """
        meetings = self.meetings(setup)
        if has_run:
            return dict.fromkeys(meetings, 1.0)
        if not setup.decode_flags:
            return dict.fromkeys(meetings, 0.4)
        credits = {name: 1.5 if f"{_UNEQUAL} --" in name else 0.1 for name in meetings}
        return credits | {self._dead_end(setup): 1}

    def _dead_end(self, setup: Setup) -> str:
        """Under this name are counted the early ends of a connector with these unequal flags."""
        names = sorted(flag.name for flag in Flags.of_words(setup.decode_flags))
        return " & ".join(("ended early", setup.connector, *names))

    def _settings_of(self, setup: Setup) -> set[str]:
        """Names those that are not pinned, and says which differ between P and D."""
        shared, own, pinned = (
            {flag.name.partition(".")[0] for flag in flags}
            for flags in (*map(Flags.of_words, (setup.flags, setup.decode_flags)), self._pinned)
        )
        names = (shared - pinned) | {f"{_UNEQUAL} {name}" for name in own}
        if (sizes := (setup.prefill_tp, setup.decode_tp)) != (1, 1):
            names.add("TP" if setup.one_engine or len(set(sizes)) == 1 else f"{_UNEQUAL} TP")
        return names

    @cached_property
    def _pinned(self) -> Flags:
        return Flags.parse(self.pinned)

    @cached_property
    def _models(self) -> dict[str, Model]:
        return {name: find_model(name, self._pinned) for name in self.models}

    def _drafters(self, name: str) -> list[str]:
        """Returns the flag of each drafter that the model can have. A repeat makes it likelier."""
        toys = DRAFTER_NAMES if name in _TAKE_TOY_DRAFTERS else ()
        flags = [f"--speculative-config.model={TOY_PREFIX}{toy}" for toy in toys]
        has_mtp = self._models[name].has_mtp_layer(self._pinned)
        return [*flags, *["--speculative-config.method=mtp"] * 8 * has_mtp]

    def _ways(self) -> Iterator[tuple[str, bool]]:
        for name in self.connectors:
            yield name, name in (NO_OFFLOADER, *OFFLOADERS)
            if name.endswith(OFFLOAD_SUFFIX):
                # Only on an engine alone can a script evict blocks, and so reach the offloader.
                yield "offload", True

    def _draw(self, rng: random.Random) -> Setup:
        name, pinned = rng.choice(self.models), self._pinned
        connector, one_engine = rng.choice(list(self._ways()))
        model = self._models[name]
        state = State.of(model.text_config(pinned))
        settings = _settings(state, connector, one_engine, self._drafters(name))
        taken = {flag.setting.partition(".")[0] for flag in pinned}
        sides: list[list[str]] = [[], [], []]
        for chance, choices in settings:
            if rng.random() < chance:
                chosen = [shlex.split(words) for words in rng.choice(choices)]
                names = {f.setting.partition(".")[0] for w in chosen for f in Flags.of_words(w)}
                # Connectors refuse many differences between P and D, so a set-up has one at most.
                if taken.isdisjoint(names) and not (sides[1] and len(chosen) > 1):
                    taken |= names
                    for side, words in zip(sides, chosen, strict=False):
                        side += words
        sizes = rng.choices([(1, 1), (1, 2), (2, 1), (2, 2)], [12, 4, 3, 1])[0]
        if "--tensor-parallel-size" in pinned:
            sizes = 1, 1
        return Setup(
            model=name,
            connector=connector,
            one_engine=one_engine,
            prefill_tp=1 if one_engine else sizes[0],
            decode_tp=sizes[1],
            flags=(*sides[0], *pinned.words()),
            prefill_flags=tuple(sides[1]),
            decode_flags=tuple(sides[2]),
        )


def _settings(
    state: State, connector: str, one_engine: bool, drafters: Sequence[str]
) -> list[tuple[float, list[tuple[str, ...]]]]:
    """Gives each setting's chance and choices. A choice has flags for both engines, for P and D."""

    def alike(*flags: str) -> list[tuple[str, ...]]:
        return [(words,) for words in flags]

    def apart(flag: str, *values: str) -> list[tuple[str, ...]]:
        pairs = itertools.permutations(values, 2)
        return [] if one_engine else [("", f"{flag}={p}", f"{flag}={d}") for p, d in pairs]

    def when(condition: object, chance: float) -> float:
        return chance if condition else 0

    count = "--speculative-config.num_speculative_tokens"
    drafts = alike(*(f"{drafter} {count}={n}" for drafter in drafters for n in (1, 2, 3)))
    drafts += [(drafter, p, d) for drafter in drafters for _, p, d in apart(count, "1", "2")]
    # vLLM raises a small block until it holds a recurrent state.
    blocks = "16", "128" if state.recurrent else "32"
    has_checkpoints = state.recurrent and not state.without_attention
    state_type = "--mamba-ssm-cache-dtype"
    return [
        (min(len(drafters) / 16, 0.6), drafts),
        (when(not one_engine, 0.2), alike("--no-enable-prefix-caching")),
        (0.45, alike("--no-async-scheduling")),
        (0.3, [*alike(*(f"--block-size={n}" for n in blocks)), *apart("--block-size", *blocks)]),
        (0.3, alike(*(f"--max-num-batched-tokens={count}" for count in (160, 256, 512)))),
        (0.15, alike("--long-prefill-token-threshold=70")),
        (0.1, alike("--max-num-seqs=2", "--max-num-seqs=3")),
        (0.1, alike("--dtype=bfloat16")),
        (when(not state.without_attention, 0.05), alike("--kv-cache-dtype=fp8")),
        (when(has_checkpoints, 0.3), alike("--prefix-match-unit=16")),
        (when(has_checkpoints, 0.2), alike("--enable-mamba-shared-prefix-checkpoint")),
        (
            when(state.recurrent or state.windows, 0.2),
            alike("--prefix-cache-retention-interval=None"),
        ),
        (
            when(state.recurrent and not state.short_conv, 0.25),
            [*alike(f"{state_type}=float16"), *apart(state_type, "float16", "bfloat16")],
        ),
        (when(connector == "nixl", 0.35), alike(_BIDIRECTIONAL)),
    ]
