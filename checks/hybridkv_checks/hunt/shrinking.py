"""Makes a failing script or set-up smaller, a step at a time. It starts no engine itself."""

from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

from msgspec.structs import replace

from hybridkv.connector_table import NO_OFFLOADER, OFFLOAD_SUFFIX
from hybridkv.launch.planning.flags import Flags
from hybridkv_checks.hunt.script import Piece, Script, Turn, Wave
from hybridkv_checks.hunt.setups import Setup

Thing = TypeVar("Thing", Script, Setup)
Item = TypeVar("Item")

_PLAIN = Turn(prompt=(Piece(seed=0, length=1),))
_EXTRAS = (
    *("hangs_up", "preempt_at", "aborted_in_load", "aborted_in_store"),
    *("keep_cached", "salt", "dropped", "follows"),
)


def shrink(
    thing: Thing, smaller: Callable[[Thing], Iterator[Thing]], fails: Callable[[Thing], bool]
) -> Thing:
    """Takes the first smaller thing that still fails, until there is none. Each is tried once."""
    tried = {thing}
    while True:
        for candidate in smaller(thing):
            if candidate not in tried:
                tried.add(candidate)
                if fails(candidate):
                    thing = candidate
                    break
        else:
            return thing


def smaller_scripts(script: Script, block: int) -> Iterator[Script]:
    """The largest cuts come first. Lengths fall by whole blocks first, which keeps their edges."""
    return (one for one in _cuts(script, block) if not any(one.flaws()))


def up_to(script: Script, request: int) -> Iterator[Script]:
    """Gives the request of this number alone, and then with all that came before it."""
    turns = list(enumerate(script.turns))[:request]
    for kept in (turns[-1:], turns):
        if not any((cut := _rewritten(script, dict(kept))).flaws()):
            yield cut


def _cuts(script: Script, block: int) -> Iterator[Script]:
    turns = script.turns
    for kept in _fewer(tuple(range(len(turns)))):
        yield _rewritten(script, {at: turns[at] for at in kept})
    yield replace(script, pool_requests=0)
    for at, wave in enumerate(script.rounds):
        for arrivals in _earlier(wave.arrivals):
            yield replace(script, rounds=_with(script.rounds, at, replace(wave, arrivals=arrivals)))
    # Requests that share a piece must go on sharing it.
    for piece in dict.fromkeys(piece for turn in turns for piece in turn.prompt):
        for length in _shorter(piece.length, block):
            yield script.with_piece(piece, replace(piece, length=length))
    for at, turn in enumerate(turns):
        for plainer in _plainer(turn):
            yield _rewritten(script, dict(enumerate(turns)) | {at: plainer})


def _earlier(arrivals: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    yield ()
    for at, step in enumerate(arrivals):
        for earlier in (0, step // 2, step - 1) if step else ():
            yield _with(arrivals, at, earlier)


def _plainer(turn: Turn) -> Iterator[Turn]:
    for name in _EXTRAS:
        yield replace(turn, **{name: getattr(_PLAIN, name)})
    for prompt in _fewer(turn.prompt):
        yield replace(turn, prompt=prompt)
    for count in (_PLAIN.new_tokens, turn.preempt_at + 1, turn.new_tokens // 2):
        if _PLAIN.new_tokens <= count < turn.new_tokens:
            yield replace(turn, new_tokens=count)


def _shorter(length: int, block: int) -> list[int]:
    rest = length % block
    lengths = (1, rest, rest + block, length - block, length // 2, length - 1)
    return [one for one in dict.fromkeys(lengths) if 0 < one < length]


def _fewer(items: tuple[Item, ...]) -> Iterator[tuple[Item, ...]]:
    """Leaves out each half, then each quarter, and so on down to each item."""
    size = len(items)
    while size > 1:
        size = -(-size // 2)
        for start in reversed(range(0, len(items), size)):
            yield (*items[:start], *items[start + size :])


def _with(items: tuple[Item, ...], at: int, item: Item) -> tuple[Item, ...]:
    return (*items[:at], item, *items[at + 1 :])


def _rewritten(script: Script, turns: dict[int, Turn]) -> Script:
    """Has `turns` at their places in the script, and nothing at the other places."""
    places, waves = iter(range(len(script.turns))), []
    for wave in script.rounds:
        talks = [
            tuple(turns[at] for _, at in zip(talk, places, strict=False) if at in turns)
            for talk in wave.conversations
        ]
        if kept := tuple(filter(None, talks)):
            steps = tuple(step for step, talk in zip(wave.arrivals, talks, strict=False) if talk)
            waves.append(Wave(conversations=kept, arrivals=steps if len(kept) > 1 else ()))
    return replace(script, rounds=tuple(waves))


def smaller_setups(setup: Setup, pinned: Collection[str]) -> Iterator[Setup]:
    """Each costs a launch, so the first has nothing but what the user has pinned."""
    kept = {flag.name.partition(".")[0] for flag in Flags.parse(list(pinned))}
    sides = ("flags", "prefill_flags", "decode_flags")
    flags = {side: Flags.of_words(getattr(setup, side)) for side in sides}
    names = dict.fromkeys(flag.name.partition(".")[0] for one in flags.values() for flag in one)
    free = [name for name in names if name not in kept]

    def without(*names: str) -> Setup:
        if not names:
            return setup
        return replace(setup, **{side: one.without(*names).words() for side, one in flags.items()})

    yield replace(without(*free), prefill_tp=1, decode_tp=1)
    yield without(*free)
    yield replace(setup, prefill_tp=1, decode_tp=1)
    yield from map(without, free)
    plain = NO_OFFLOADER if setup.one_engine else setup.connector.removesuffix(OFFLOAD_SUFFIX)
    yield replace(setup, connector=plain)
