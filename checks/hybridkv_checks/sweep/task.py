"""Finds an lm-eval task, and builds it on the sweep's data. lm-eval's loader is used here alone."""

import difflib
from pathlib import Path
from typing import Any

import jinja2.meta
import jinja2.nodes
import lm_eval.tasks
import lm_eval.utils
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from hybridkv.errors import UsageError
from hybridkv.inputs import open_regular
from hybridkv.launch.planning.config_file import check_expansion
from hybridkv_checks.sweep.data import Fields, FolderSplits, hub_splits
from hybridkv_checks.sweep.options import SweepOptions

# This is the default of lm-eval's own command, so that both draw the same shots.
_SHOT_SEED = 1234
_MAX_TASK_BYTES = 16 << 20


def build_task(name: str, options: SweepOptions) -> Any:
    """`name` is a task of lm-eval's, or the path of a task's YAML file."""
    file = _task_file(name)
    # Checked before the task's own code is imported, which for some tasks downloads more.
    _check_fits(name, load_yaml(file, resolve_func=False))
    config = load_yaml(file, resolve_func=True)
    if options.shots is not None:
        config["num_fewshot"] = options.shots
    config["num_fewshot"] = config.get("num_fewshot") or 0
    if options.fixed_shots:
        config["fewshot_config"] = (config.get("fewshot_config") or {}) | {"sampler": "first_n"}
    if not config["num_fewshot"]:
        # lm-eval opens the split of the shots even if it draws none.
        config["fewshot_config"] = {"split": None, "samples": []}

    subset = config.get("dataset_name")
    if options.data is not None:
        splits = FolderSplits(Path(options.data).expanduser(), subset, _fields(config))
        config["custom_dataset"] = lambda **_: splits
    elif not config.get("custom_dataset") and config.get("dataset_path"):
        loaded = hub_splits(config["dataset_path"], subset, config.get("dataset_kwargs") or {})
        config["custom_dataset"] = lambda **_: loaded

    [task] = TaskManager(include_defaults=False).load(config)["tasks"].values()
    task.set_fewshot_seed(_SHOT_SEED)
    return task


def _task_file(name: str) -> Path:
    if name.lower().endswith((".yaml", ".yml")):
        if not (path := Path(name).expanduser()).is_file():
            raise UsageError(f"The task file {name} does not exist.")
        with open_regular(path, _MAX_TASK_BYTES) as file:
            check_expansion(f"The task file {name}", file.read(_MAX_TASK_BYTES), _MAX_TASK_BYTES)
        return path
    # Indexing every task takes long, and most are in a folder of their own name.
    folder = Path(lm_eval.tasks.__file__).parent
    for place in (folder / name.lower().partition("_")[0], folder):
        if folder in (place, place.parent) and place.is_dir():
            index = TaskManager(include_defaults=False, include_path=place).task_index
            if entry := index.get(name) or index.get(name.lower()):
                if entry.yaml_path is None:
                    raise UsageError(f"{name} is a tag of several tasks.", "Name one of them.")
                return Path(entry.yaml_path)
    close = difflib.get_close_matches(name, index, n=1)
    guess = f" Did you mean {close[0]}?" if close else ""
    raise UsageError(f"lm-eval has no task {name!r}.{guess}", "See `lm_eval ls tasks`.")


def _check_fits(name: str, config: dict[str, Any]) -> None:
    output = config.get("output_type", "generate_until")
    problems = {
        "is a group, or names no task": not isinstance(config.get("task"), str),
        f"is scored by {output}, and generates nothing on D": output != "generate_until",
        "runs code that the model wrote": config.get("unsafe_code"),
        "has images or audio": config.get("doc_to_image") or config.get("doc_to_audio"),
        "asks each question several times": config.get("repeats", 1) != 1,
    }
    for problem, has in problems.items():
        if has:
            raise UsageError(f"The task {name} {problem}.", "A sweep needs one such as gsm8k.")


def _fields(config: dict[str, Any]) -> Fields:
    """Returns the keys that the task's templates use.

    A template with a condition needs none for sure.
    """
    fields: dict[str, bool] = {}
    if config.get("process_docs"):
        return fields
    for template in (config.get("doc_to_text"), config.get("doc_to_target")):
        if isinstance(template, str) and template.isidentifier():
            fields[template] = True
        elif isinstance(template, str):
            tree = lm_eval.utils.env.parse(template)
            is_certain = not tree.find((jinja2.nodes.If, jinja2.nodes.CondExpr))
            for name in sorted(jinja2.meta.find_undeclared_variables(tree)):
                fields[name] = fields.get(name, False) or is_certain
    return fields
