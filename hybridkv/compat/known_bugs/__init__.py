"""vLLM's known bugs and limits, by release. Imports neither torch nor vLLM.

A caller puts what it knows into `PairFacts`, and `matches` gives the rows that apply.
"""

from hybridkv.compat.known_bugs.facts import PairFacts, RequestFacts, Side, State
from hybridkv.compat.known_bugs.records import KnownBug, Match
from hybridkv.compat.known_bugs.table import KNOWN_BUGS, matches

__all__ = [
    "KNOWN_BUGS",
    "KnownBug",
    "Match",
    "PairFacts",
    "RequestFacts",
    "Side",
    "State",
    "matches",
]
