"""A model whose weights can change under one path, while its own files stay as they are."""

import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from hybridkv.connector_table import extra_of
from hybridkv.errors import HybridKVError
from hybridkv.launch.planning.plan import PairPlan
from hybridkv.launch.process.pair import Progress, _build_toy

# All later layers' state depends on the first layer, and only its shards have to be copied.
_IN_FIRST_LAYER = re.compile(r"(?:.*\.)?(?:layers|blocks|h)\.0\..*\.weight")
_FLOAT_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "F8_E4M3": 1, "F8_E5M2": 1}
# A prime stride reaches every row and column. Changing signs keeps each value in its type's range.
_STRIDE = 31
_SIGN = 0x80
_READS_SAFETENSORS = ("auto", "hf", "safetensors", "fastsafetensors", "runai_streamer", "mistral")


class NoOtherWeights(HybridKVError):
    """No other weights can be made for this pair. The message says why."""


@dataclass(frozen=True)
class UpdatableModel:
    """The engines of `plan` read the model through a folder of links."""

    plan: PairPlan
    _links: Path
    _changed: Path

    def update(self) -> None:
        """An engine that starts from now on gets the other weights. Call it once."""
        for shard in list(self._changed.iterdir()):
            shard.replace(self._links / shard.name)


@contextmanager
def updatable(plan: PairPlan, progress: Progress = lambda _: None) -> Iterator[UpdatableModel]:
    """Raises `NoOtherWeights`. All that this writes is in a temporary folder."""
    _check_engines(plan)
    _build_toy(plan.config.model, progress)
    model = Path(plan.model_path)
    if not (model.is_absolute() and model.is_dir()):
        raise NoOtherWeights("The model is not a toy or a folder on this machine.")
    with ExitStack() as stack:
        try:
            root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hybridkv-")))
            links, changed = root / "current" / model.name, root / "next"
            _write_changed_shards(model, changed)
            links.mkdir(parents=True)
            for entry in model.iterdir():
                (links / entry.name).symlink_to(entry)
        except OSError as error:
            raise NoOtherWeights(
                f"A shard could not be copied to the temporary folder: {error.strerror}."
            ) from None
        engines = {k: replace(it, model_path=str(links)) for k, it in plan._engines.items()}
        yield UpdatableModel(replace(plan, model_path=str(links), _engines=engines), links, changed)


def _check_engines(plan: PairPlan) -> None:
    for engine in plan._engines.values():
        if (load_format := engine.flags.value("--load-format") or "auto") not in _READS_SAFETENSORS:
            raise NoOtherWeights(f"The engines have --load-format {load_format}.")
        if extra_of(engine.carrier).get("weights_id"):
            raise NoOtherWeights("The connector is told by weights_id that the weights are equal.")


def _write_changed_shards(model: Path, folder: Path) -> None:
    signs = {shard: _sign_bytes(shard) for shard in model.glob("*.safetensors")}
    if not any(signs.values()):
        raise NoOtherWeights("The model's first layer has no matrix of floats in safetensors.")
    folder.mkdir()
    for shard, places in signs.items():
        if places:
            data = np.memmap(shutil.copyfile(shard, folder / shard.name), np.uint8, "r+")
            for place in places:
                data[place] ^= _SIGN
            data.flush()


def _sign_bytes(shard: Path) -> list[slice]:
    """Returns the bytes of the file that hold the signs to change. Values are little-endian."""
    try:
        with shard.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(length, shard.stat().st_size)))
    except ValueError:
        return []  # The launcher has checked the shards that the model's index names.
    places = []
    for name, tensor in header.items():
        is_matrix = _IN_FIRST_LAYER.fullmatch(name) and len(tensor["shape"]) == 2
        if is_matrix and (size := _FLOAT_BYTES.get(tensor["dtype"])):
            start, stop = (8 + length + offset for offset in tensor["data_offsets"])
            places.append(slice(start + size - 1, stop, size * _STRIDE))
    return places
