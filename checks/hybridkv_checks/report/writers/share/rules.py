"""Declares the kinds of value that may be shared.

A rule gives what to show, or None to leave it out.
"""

import math
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from hybridkv.connector_table import CARRIERS, CLASS_NAMES, OFFLOAD_SUFFIX, OFFLOADERS
from hybridkv.faults import FAULTS
from hybridkv.launch.planning.models import TOY_PREFIX
from hybridkv.toys import TOY_NAMES
from hybridkv.toys.drafters import DRAFTER_NAMES
from hybridkv.twins.records import TWIN_PREFIX

Rule = Callable[[Any], Any]

_HUB_NAME = re.compile(r"[A-Za-z0-9][\w-]{0,63}/[A-Za-z0-9][\w.-]{0,95}", re.ASCII)
_HUB_CACHE = re.compile(r".*/models--([\w-]+?)--([\w.-]+)/snapshots/[0-9a-f]{40}/?")
_ENGINE = re.compile(r"\b(prefill|decode)(-\d{1,3})?\b", re.ASCII)
_VERSION = re.compile(r"\d{1,4}(\.\d{1,4}){1,2}((a|b|rc)\d{1,3})?(\.post\d{1,3})?(\.dev\d{1,9})?")
_BUILD = re.compile(r"g[0-9a-f]{7,12}|cu\d{3}|cpu|rocm\d{3}")


def whole(value: Any) -> int | None:
    return value if type(value) is int and abs(value) < 1 << 64 else None


def number(value: Any) -> float | None:
    return value if type(value) is float and math.isfinite(value) else whole(value)


def truth(value: Any) -> bool | None:
    return value if type(value) is bool else None


def span(value: Any) -> list[int] | None:
    ends = each(whole)(value)
    return ends if ends and len(ends) == len(value) == 2 and ends[0] < ends[1] else None


def one_of(words: str) -> Rule:
    known = frozenset(words.split())
    return lambda value: value if isinstance(value, str) and value in known else None


def shaped(pattern: str) -> Rule:
    """Use this only for patterns that leave no room for a word of the user's choice."""
    shape = re.compile(pattern, re.ASCII)
    return lambda value: value if isinstance(value, str) and shape.fullmatch(value) else None


def each(rule: Rule) -> Rule:
    def apply(values: Any) -> list[Any] | None:
        items = map(rule, values) if isinstance(values, list | tuple) else ()
        return [item for item in items if item is not None] or None

    return apply


def keys(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


def fields(rules: Mapping[str, Rule]) -> Rule:
    return lambda values: picked(values, rules) or None


def picked(values: Any, rules: Mapping[str, Rule]) -> dict[str, Any]:
    given = values if isinstance(values, dict) else {}
    shown = {key: rule(given[key]) for key, rule in rules.items() if key in given}
    return {key: value for key, value in shown.items() if value is not None}


def version(value: Any) -> str | None:
    """Whoever builds a wheel chooses what follows the +, so only a commit or a platform stays."""
    public, _, local = value.partition("+") if isinstance(value, str) else ("", "", "")
    if not _VERSION.fullmatch(public):
        return None
    build = ".".join(filter(_BUILD.fullmatch, local.split(".")))
    return f"{public}+{build}" if build else public


def model(value: Any) -> str | None:
    """Returns a toy, a twin or a hub name. A folder's name is the user's own."""
    if not isinstance(value, str):
        return None
    if value.startswith(TOY_PREFIX):
        return value if value.removeprefix(TOY_PREFIX) in (*TOY_NAMES, *DRAFTER_NAMES) else None
    if value.startswith(TWIN_PREFIX):
        # Of a private model, the reader learns only that this was a twin.
        return TWIN_PREFIX + (model(value.removeprefix(TWIN_PREFIX)) or "MODEL")
    if cached := _HUB_CACHE.fullmatch(value):
        value = "/".join(cached.groups())
    return value if _HUB_NAME.fullmatch(value) and not os.path.exists(value) else None


_layer_word = shaped(
    r"\d{1,4}|model|language_model|backbone|decoder|transformer|layers|blocks|h|mixer|attn"
    r"|self_attn|attention|linear_attn|mla_attn|indexer|k_cache|mamba|conv|short_conv|mtp"
    r"|mtp_block|draft_model|output"
)


def layer(value: Any) -> str | None:
    if not isinstance(value, str):
        return None
    return ".".join(_layer_word(word) or "_" for word in value.split(".")[:12])


engine_name = shaped(r"(prefill|decode|engine|router)([-/ ]\d{1,3}){0,2}")
fault = one_of(" ".join(FAULTS))
dtype = shaped(
    r"auto|half|float|(b?float|bf|fp|u?int|nvfp|mxfp)(4|8|16|32)"
    r"(_e4m3(fn)?|_e5m2|_inc|_ds_mla|_per_token_head)?"
)
connector_option = one_of(
    " ".join([*(f"{name} {name}{OFFLOAD_SUFFIX}" for name in CARRIERS), *OFFLOADERS])
)
connector_class = one_of(" ".join(CLASS_NAMES))


def route(value: Any) -> list[str] | None:
    """Returns the two engines, out of a list or a sentence. Their names are hybridkv's own."""
    names = [name[0] for name in _ENGINE.finditer(str(value))]
    return names if len(names) == 2 else None


def connector(value: Any) -> str | None:
    return connector_option(value) or connector_class(value) or one_of("none")(value)


def planted(value: Any) -> str | None:
    name, at, engine = value.partition("@") if isinstance(value, str) else ("", "", "")
    return value if fault(name) and (not at or engine_name(engine)) else None
