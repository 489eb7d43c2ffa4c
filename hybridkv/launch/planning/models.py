"""What can be known of a model before an engine loads it."""

import difflib
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hybridkv.compat.architectures import dropped
from hybridkv.errors import UsageError
from hybridkv.launch.planning.flags import Flags, scaled_count
from hybridkv.launch.planning.model_files import check_model_folder, read_json_object
from hybridkv.toys import TOY_NAMES, get_toy
from hybridkv.twins.records import TWIN_PREFIX, Twin
from hybridkv.twins.store import build_twin, folder_of

TOY_PREFIX = "toy:"
# The models whose weights hybridkv draws itself.
SEEDED_PREFIXES = (TOY_PREFIX, TWIN_PREFIX)
ALLOW_LONG_VARIABLE = "VLLM_ALLOW_LONG_MAX_MODEL_LEN"

# The counts that tensor parallelism splits, under the names that configs use for them.
_SPLIT = {
    "num_attention_heads": "attention heads",
    "mamba_num_heads": "Mamba heads",
    "mamba_n_heads": "Mamba heads",
    "num_heads": "heads",
    "linear_num_key_heads": "Gated DeltaNet key heads",
    "linear_num_value_heads": "Gated DeltaNet value heads",
}
_GROUP_KEYS = ("n_groups", "mamba_n_groups")
QUANTIZATION_FILE = "hf_quant_config.json"
_MTP_KEYS = (
    "num_nextn_predict_layers",
    "mtp_num_hidden_layers",
    "num_mtp_modules",
    "num_mtp_layers",
)


@dataclass(frozen=True)
class Model:
    """`path` is what `vllm serve` is given. `config` is empty where it cannot be read."""

    name: str
    path: str
    config: Mapping[str, Any]
    default_args: tuple[str, ...] = ()
    gpu_args: tuple[str, ...] = ()
    twin: Twin | None = None

    def text_config(self, flags: Flags) -> dict[str, Any]:
        """The language model's settings, as an engine with these flags sees them."""
        overrides = flags.json_object("--hf-overrides")
        config: dict[str, Any] = {}
        for source in (self.config, overrides):
            inner = source.get("text_config")
            config |= {**source, **inner} if isinstance(inner, dict) else source
        return config

    def max_model_len(self, flags: Flags) -> int | None:
        if (given := flags.value("--max-model-len")) is not None:
            return scaled_count(given)
        return self._trained_length(flags)

    def check_length(self, flags: Flags) -> None:
        asked, limit = self.max_model_len(flags), self._trained_length(flags)
        if asked and limit and asked > limit:
            raise UsageError(
                f"--max-model-len {asked} is past the {limit} positions of {self.name}.",
                f"Lower it, or export {ALLOW_LONG_VARIABLE}=1.",
            )

    def _trained_length(self, flags: Flags) -> int | None:
        config = self.text_config(flags)
        rope = str([config.get("rope_parameters"), config.get("rope_scaling")])
        if "factor" in rope or "model_max_length" in config or "max_seq_len" in config:
            # vLLM stretches the limit by rules of its own, and too low a guess refuses good input.
            return None
        return _count(config, "max_position_embeddings")

    def vocab_size(self, flags: Flags) -> int | None:
        return _count(self.text_config(flags), "vocab_size")

    def has_mtp_layer(self, flags: Flags) -> bool:
        config = self.text_config(flags)
        # Qwen3-Next has one, though its config does not say so.
        return any(map(config.get, _MTP_KEYS)) or config.get("model_type") == "qwen3_next"

    def check_drafter(self, flags: Flags) -> None:
        """For some architectures vLLM assumes an MTP layer, so a silent config is left to it."""
        drafts, config = flags.json_object("--speculative-config"), self.text_config(flags)
        if not str(drafts.get("method")).endswith("mtp") or drafts.keys() & {"model", "subfolder"}:
            return
        counts = [config[key] for key in _MTP_KEYS if config.get(key) is not None]
        if not any(counts) and (counts or self.name.startswith(TOY_PREFIX)):
            raise UsageError(
                f"--speculative-config asks for MTP, but {self.name} has no MTP layer.",
                f"Leave it out, or use a model that has one, such as {TOY_PREFIX}qwen3.5.",
            )

    def check_architecture(self, flags: Flags) -> None:
        """vLLM would fall back on `transformers`' code, which works only for attention."""
        config = self.text_config(flags)
        names = flags.json_object("--hf-overrides").get("architectures")
        is_recurrent = any(re.search("mamba|linear_attn|state_size|attn_type", k) for k in config)
        if is_recurrent and (reason := dropped(names or self.config.get("architectures"))):
            raise UsageError(f"Cannot run {self.name}: {reason}")

    def check_tp(self, role: str, tp: int, flags: Flags) -> None:
        config = self.text_config(flags)
        if problem := _tp_problem(config, tp):
            fitting = [str(size) for size in range(1, 17) if not _tp_problem(config, size)]
            raise UsageError(
                f"--{role}-tp {tp} does not divide the {problem} of {self.name}.",
                f"Sizes that fit: {', '.join(fitting)}.",
            )


def find_model(name: str, flags: Flags) -> Model:
    """Look a model up, and check the files of it that are on this machine."""
    if name.startswith(TOY_PREFIX):
        return _toy(name)
    if name.startswith(TWIN_PREFIX):
        return _twin(name, flags)
    if "://" in name or "--hf-config-path" in flags:
        return Model(name, name, {})
    path = Path(os.path.expanduser(name))
    if path.is_dir():
        return Model(name, str(path.absolute()), check_model_folder(path, flags))
    if path.exists():
        if path.suffix == ".gguf":
            return Model(name, str(path.absolute()), {})
        raise UsageError(f"The model {name} is a file.", "Name the folder that holds config.json.")
    _refuse_missing_folder(name)
    if name in TOY_NAMES:
        raise UsageError(f"Unknown model {name}.", f"Did you mean {TOY_PREFIX}{name}?")
    if os.environ.get("VLLM_USE_MODELSCOPE", "").lower() in ("1", "true") or "--hf-token" in flags:
        # The model is on ModelScope, or needs a token that only the engines are given.
        return Model(name, name, {})
    file = _hub_file(name, flags)
    return Model(name, name, check_model_folder(file.parent, flags, complete=False) if file else {})


def _refuse_missing_folder(name: str) -> None:
    if name.startswith(("/", ".", "~")) or name.endswith("/") or name.count("/") > 1:
        raise UsageError(f"The model folder {name} does not exist.")


def _twin(name: str, flags: Flags) -> Model:
    """Only vLLM can say what a twin is to be, so this builds it if the cache lacks it."""
    folder = build_twin(name, *_twin_source(name, flags))
    twin = Twin.read(folder)
    config = read_json_object(folder / "config.json")
    return Model(name, str(folder), config, twin.serve_args, twin=twin)


def twin_folder(name: str, flags: Flags) -> Path:
    """Its name changes with all that the twin is made from. Nothing is built."""
    return folder_of(*_twin_source(name, flags))


def _twin_source(name: str, flags: Flags) -> tuple[dict[str, Any], tuple[str, ...]]:
    if not (source := name.removeprefix(TWIN_PREFIX)) or source.startswith(SEEDED_PREFIXES):
        raise UsageError(f"{TWIN_PREFIX} needs a hub name or a folder after it.")
    path = Path(os.path.expanduser(source))
    if not path.exists():
        _refuse_missing_folder(source)
    file = (path / "config.json" if path.is_dir() else path) if path.exists() else None
    if not (file := file or _hub_file(source, flags)) or not file.exists():
        raise UsageError(f"{source} has no config.json, which a twin is made from.")
    config = read_json_object(file)
    if not config.get("quantization_config"):
        beside: Path | None = file.with_name(QUANTIZATION_FILE)
        if not path.exists():
            with suppress(UsageError):  # The cached config.json still serves with no network.
                beside = _hub_file(source, flags, QUANTIZATION_FILE)
        if beside and beside.exists():
            # Older ModelOpt checkpoints ask for their fp8 cache there.
            config["quantization_config"] = {"quant_method": "modelopt"} | read_json_object(beside)
    # A window is fitted to the block, so the user's own block size goes into the twin.
    size = flags.value("--block-size")
    return config, ("--block-size", size) if size else ()


def _toy(name: str) -> Model:
    toy_name = name.removeprefix(TOY_PREFIX)
    if toy_name not in TOY_NAMES:
        close = difflib.get_close_matches(toy_name.lower(), TOY_NAMES, n=1)
        guess = f"Did you mean {TOY_PREFIX}{close[0]}? " if close else ""
        choices = ", ".join(TOY_PREFIX + toy for toy in TOY_NAMES)
        raise UsageError(f"Unknown model {name}.", f"{guess}The toys are {choices}.")
    toy = get_toy(toy_name)
    return Model(name, str(toy.path), toy.config, tuple(toy.serve_args), toy.gpu_args)


def _hub_file(name: str, flags: Flags, file: str = "config.json") -> Path | None:
    """Returns a file of a hub model, in the hub's cache."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    revision, token = flags.value("--revision"), flags.value("--hf-token")
    forms = "MODEL is a hub name, a folder, toy:NAME or twin:MODEL."
    try:
        cached = hub.try_to_load_from_cache(name, file, revision=revision)
        if isinstance(cached, str):
            return Path(cached)
        # This asks once, where a download would retry for half a minute before giving up.
        hub.get_hf_file_metadata(hub.hf_hub_url(name, file, revision=revision), token=token)
        return Path(hub.hf_hub_download(name, file, revision=revision, token=token))
    except errors.GatedRepoError:
        raise UsageError(
            f"The model {name} is gated.", "Ask for access on the hub, then run `hf auth login`."
        ) from None
    except errors.RevisionNotFoundError:
        raise UsageError(f"The model {name} has no revision {revision}.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UsageError(
            f"Unknown model {name}: there is no such folder, and the hub shows no such model.",
            f"{forms} A private model needs `hf auth login`.",
        ) from None
    except errors.RemoteEntryNotFoundError:
        # Mistral's own format, for one, has no config.json.
        return None
    except Exception as error:
        # The client's transport errors come from whichever HTTP library its release uses.
        reason = (
            str(error).strip().partition("\n")[0].removesuffix(": None.") or type(error).__name__
        )
        raise UsageError(
            f"Unknown model {name}: it is no folder, is not cached, and the hub did not give it "
            f"({reason}).",
            forms,
        ) from None


def _count(config: Mapping[str, Any], key: str) -> int | None:
    value = config.get(key)
    return value if type(value) is int and value > 0 else None


def _tp_problem(config: Mapping[str, Any], tp: int) -> str | None:
    for key, what in _SPLIT.items():
        if (count := _count(config, key)) and count % tp:
            return f"{count} {what}"
    # With fewer KV heads than ranks, vLLM copies each head to several ranks.
    if (count := _count(config, "num_key_value_heads")) and count % tp and tp % count:
        return f"{count} KV heads"
    for key in _GROUP_KEYS:
        # A lone group is copied to every rank.
        if (count := _count(config, key)) and count > 1 and count % tp:
            return f"{count} Mamba B/C groups"
    return None
