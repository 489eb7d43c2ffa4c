"""These are the findings of `verify-cache`."""

from hybridkv_checks.report.catalogue.codes import Code
from hybridkv_checks.report.catalogue.entry import Entry

_LOOKUP_HINT = (
    "Answers are right, but these prompts are computed again. Look at what that cache group "
    "stores, and at how the lookup joins the groups' hits."
)

VERIFY_CACHE: dict[Code, Entry] = {
    "never-hits": Entry(
        levels=("error",),
        meaning="A cache served nothing, though its settings promise hits.",
        causes="One cache group's blocks are never cached. The finding names it.",
        hint=_LOOKUP_HINT,
    ),
    "stored-never-served": Entry(
        levels=("error",),
        meaning="An offloader served none of the prompts that returned after their eviction.",
        causes="Its lookup asks for other keys or boundaries than its stores use.",
        hint="Answers are right, but every store is wasted. Compare the keys that a store writes "
        "with those that a lookup asks for. Try without a drafter.",
    ),
    "hit-missed": Entry(
        levels=("error",),
        meaning="A request hit less than its engine's settings promise, in two tries.",
        causes="A checkpoint was not kept, or a lookup stops short.",
        hint=_LOOKUP_HINT,
    ),
    "caching-off": Entry(
        levels=("gap",),
        meaning="A setting switches a cache off.",
        causes="The message names it.",
    ),
    "hits-not-checked": Entry(
        levels=("gap", "warning"),
        meaning="A cache was not tried, or is too small for its hits to be judged.",
        causes="Raise `cpu_bytes_to_use`, the pool or the context. An attached engine's offloader "
        "may store only what an eviction takes.",
    ),
    "attached-not-flooded": Entry(
        levels=("note",),
        meaning="A running engine's pool was never filled.",
        causes="Launch the same set-up to try evictions too.",
    ),
}
