"""The builder's process: it imports vLLM once, and forks for each model that it builds.

vLLM's parallel groups and caches belong to the process, so a process can build only one model.
"""

import gc
import json
import multiprocessing
import os
import re
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace as replace_fields

from hybridkv.compat.config_names import as_published
from hybridkv.host import preload
from hybridkv.toys.tokenizer import tokenizer_files
from hybridkv.twins import RECORD_FILE, traits
from hybridkv.twins.layers import choose_layers
from hybridkv.twins.records import CannotTwin, Job, Trait, Twin
from hybridkv.twins.shrinking import Config, Target, language_section, shrink, without_code
from hybridkv.twins.traits import Survey

Result = TypeVar("Result")

_MOST_PARAMETERS = 150_000_000
_MOST_STATE_WIDTH = 128
# The default scenario's prompts are counted in blocks, so a long block makes every check slow.
_LONGEST_BLOCK = 128
_DRAFT_LAYERS = re.compile(
    "num_nextn_predict_layers|mtp_num_hidden_layers|num_mtp_(modules|layers)"
)


def main() -> None:
    job = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Job)
    # The process is short-lived, and looking for garbage among vLLM's imports takes seconds.
    gc.disable()
    preload()
    try:
        build(job)
    except CannotTwin as refusal:
        Path(job.refusal).write_text(str(refusal), "utf-8")
    sys.stdout.flush()
    os._exit(0)


def build(job: Job) -> None:
    from hybridkv.twins.engine import models

    try:
        _build_whole(replace_fields(job, config=as_published(job.config)), ())
    except CannotTwin as refusal:
        # Some wrappers build their towers, or look for a processor, even where none is used.
        if not (inner := models.language_model(job.config)):
            raise
        print(refusal, flush=True)
        names = job.config["architectures"][0], inner["architectures"][0]
        try:
            lost = [Trait("the class around the language model", *names, kept=False)]
            _build_whole(replace_fields(job, config=as_published(inner)), lost)
        except CannotTwin as other:
            print(other, flush=True)
            raise refusal from None


def _build_whole(job: Job, lost: Sequence[Trait]) -> None:
    from hybridkv.twins.engine import models

    with tempfile.TemporaryDirectory() as scratch:
        source, config = Path(scratch), without_code(job.config)
        _write(source, config)
        doing = "vLLM cannot read its config"
        config, flags = _explaining(doing, config, models.complete, source, job.config)
        _write(source, config)
        doing = "vLLM cannot build the original on the CPU"
        original = _apart(doing, config, models.survey, source, (*flags, *job.flags))
    refusals = []
    for target in _targets(original):
        try:
            twin = _build_at(job, config, flags, original, target)
        except CannotTwin as refusal:
            print(f"{target}: {refusal}", flush=True)
            refusals.append(refusal)
        else:
            twin = replace_fields(twin, traits=(*twin.traits, *lost))
            Path(job.folder, RECORD_FILE).write_bytes(msgspec.json.encode(twin))
            return
    raise refusals[0]


def _targets(original: Survey) -> Iterator[Target]:
    """Some models take their heads at one width only, so a twin may have to keep more."""
    kept, block = choose_layers(original.layers), original.scale.block
    shared = sum(original.layers[index].borrows for index in kept)
    smallest = Target(layers=kept, shared_layers=shared, block=block, original_block=block)
    yield smallest
    yield replace(smallest, head_width=None, keeps_ratio=True)


def _build_at(
    job: Job, config: Config, flags: Sequence[str], original: Survey, target: Target
) -> Twin:
    from hybridkv.twins.engine import models, proof

    folder = Path(job.folder)
    if original.is_multimodal:
        flags = (*flags, "--language-model-only")
    target, twin = _fit(config, original, target, folder, (*flags, *job.flags))
    found = traits.compare(original, twin, target.layers)
    kinds = next(trait for trait in found if trait.name == traits.KINDS)
    if not kinds.kept:
        raise CannotTwin(f"with fewer layers it has {kinds.twin}, and not {kinds.original}.")
    if (size := sum(twin.parameters.values())) > _MOST_PARAMETERS:
        largest = max(twin.parameters, key=twin.parameters.__getitem__)
        raise CannotTwin(f"no known field shrinks {largest}, so {size:,} parameters remain.")

    block = twin.scale.block
    serve_args = (
        *flags,
        *("--max-model-len", str(min(max(1024, 16 * block), twin.plan.max_model_len))),
        # An 8-bit cache doubles the block, which must fit in a step.
        *("--max-num-batched-tokens", str(max(128, 2 * block + 32))),
        *("--max-num-seqs", "16"),
    )
    both = (*serve_args, *job.flags)
    text = language_section(config)
    has_drafter = any(_DRAFT_LAYERS.fullmatch(key) and value for key, value in text.items())
    no_drafter = _apart("it cannot be given weights", config, models.draw, folder, both)
    if has_drafter or not no_drafter:
        drafter = f"none ({no_drafter})" if no_drafter else "MTP"
        found.append(Trait("drafter", "MTP", drafter, kept=not no_drafter))
    # An engine knows a twin by this file.
    (folder / RECORD_FILE).touch()
    doing = "the CPU platform cannot run it"
    effects = _apart(doing, config, proof.effects_of_state, folder, both, twin.plan, twin.scale)
    return Twin(
        serve_args=serve_args,
        traits=(*found, *_never_kept(job.config, original, twin)),
        scale=twin.scale,
        original_scale=original.scale,
        effects=effects,
    )


def _fit(
    config: Config, original: Survey, target: Target, folder: Path, flags: Sequence[str]
) -> tuple[Target, Survey]:
    """The block follows from the widths and the window from the block, so this takes turns."""
    from hybridkv.twins.engine import models

    while True:
        _write(folder, shrink(config, target))
        twin = _apart("vLLM cannot build it smaller", config, models.survey, folder, flags)
        block = twin.scale.block
        is_small = original.grows_blocks and not twin.grows_blocks
        if twin.narrowest_head < min(original.narrowest_head, 32) and not target.keeps_ratio:
            # The model ignores `head_dim`, and divides its hidden size among the heads.
            target = replace(target, keeps_ratio=True)
        elif is_small and target.head_width == 32 and target.state_width < _MOST_STATE_WIDTH:
            target = replace(target, state_width=2 * target.state_width)
        elif twin.grows_blocks and block > _LONGEST_BLOCK and target.head_width == 32:
            target = replace(target, head_width=64)
        else:
            break
    fitted = replace(target, block=block)
    if (windowed := shrink(config, fitted)) == shrink(config, target):
        return fitted, twin
    _write(folder, windowed)
    return fitted, _apart("vLLM cannot build it smaller", config, models.survey, folder, flags)


def _never_kept(config: Config, original: Survey, twin: Survey) -> Iterator[Trait]:
    theirs, ours = (
        f"{sum(survey.parameters.values()) / 1e6:,.0f} M parameters" for survey in (original, twin)
    )
    yield Trait("widths, weights and tokenizer", theirs, ours, kept=False)
    if any(part.get("quantization_config") for part in (config, language_section(config))):
        yield Trait("quantized weights", "yes", "none", kept=False)
    if original.is_multimodal:
        yield Trait("images and sound", "yes", "none", kept=False)


def _write(folder: Path, config: Config) -> None:
    for name, text in {"config.json": json.dumps(config, indent=2), **tokenizer_files()}.items():
        (folder / name).write_text(text, "utf-8")


def _apart(doing: str, config: Config, function: Callable[..., Result], *args: Any) -> Result:
    sys.stdout.flush()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(_explaining, doing, config, function, *args).result()


def _explaining(doing: str, config: Config, function: Callable[..., Result], *args: Any) -> Result:
    try:
        return function(*args)
    except CannotTwin:
        raise
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        raise CannotTwin(f"{doing}: {_cause(error, config)}") from None


def _cause(error: BaseException, config: Config) -> str:
    """Gives the error, and the config's fields that it or the line which raised it names."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    message = " ".join(str(error).split())[:300].rstrip(".") or frame.line
    fields = {**config, **language_section(config)}
    words = dict.fromkeys(re.findall(r"\w+_\w+", f"{error} {frame.line}"))
    named = ", ".join(f"`{word}`" for word in words if word in fields)
    place = f"{type(error).__name__} in {Path(frame.filename).name}"
    return f"{message} ({place})." + (f" See {named}." if named else "")


if __name__ == "__main__":
    main()
