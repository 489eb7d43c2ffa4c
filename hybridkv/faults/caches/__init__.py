"""Faults of one engine's caches. Their mechanisms are in `scheduler` and `worker`."""

from functools import partial

from hybridkv.faults.fault import Fault

_fault = partial(Fault, command="verify-cache")
_of_the_offloader = partial(_fault, connectors=("simple-offload",))

CACHE_FAULTS: tuple[Fault, ...] = (
    _of_the_offloader(
        name="store-damaged",
        mechanism="One bit of each stored block flips in the offloader's memory.",
        code="restored-mismatch",
        cause="stored-wrongly",
    ),
    _of_the_offloader(
        name="load-cut-short",
        mechanism="A load from the offloader leaves out its last block.",
        code="restored-mismatch",
        cause="loaded-wrongly",
    ),
    _of_the_offloader(
        name="offloaded-blocks-swapped",
        mechanism="The offloader serves a prompt's first two blocks in each other's place.",
        code="restored-mismatch",
        cause="other-tokens",
    ),
    _of_the_offloader(
        name="offloader-serves-nothing",
        mechanism="The offloader stores every block, and its lookup finds none.",
        code="stored-never-served",
    ),
    _fault(
        name="salt-ignored",
        mechanism="A block's cache key leaves out the request's salt.",
        code="restored-mismatch",
        cause="other-tokens",
        needs="prefix caching",
    ),
    _fault(
        name="checkpoint-not-cached",
        mechanism="A recurrent checkpoint leaves the prefix cache as soon as it enters it.",
        code="hit-missed",
        needs="prefix caching, and a model with recurrent state",
    ),
)
