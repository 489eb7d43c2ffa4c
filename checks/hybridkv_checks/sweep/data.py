"""Reads a task's questions from a folder of files, or from the hub.

`datasets` does not read the folder. It must be told a file's encoding and delimiter, turns the
answer 007 into 7, and holds no file to the size limits.
"""

import csv
import io
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hybridkv.errors import UsageError
from hybridkv.inputs import open_regular, too_large
from hybridkv_checks.text_files import (
    MAX_RECORDS,
    MAX_TEXT_BYTES,
    json_values,
    read_text,
    up_to_the_limit,
)
from hybridkv_checks.wording import listed

MAX_PARQUET_BYTES = 1 << 30
"""The limit holds on disk, and again once the file is unpacked."""
MAX_VALUES = 1 << 25

_PARQUET_BATCH = 32
_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_LOCAL_BUILDERS = ("json", "csv", "parquet", "text", "arrow")
_HUB_SECONDS = 5
Record = dict[str, Any]
Fields = Mapping[str, bool]
"""Maps each key that a task uses to whether every record needs it."""


class FolderSplits(dict[str, Any]):
    """Reads each split when lm-eval first asks for it."""

    def __init__(self, folder: Path, subset: str | None, fields: Fields) -> None:
        if not folder.is_dir():
            problem = "is a file" if folder.exists() else "does not exist"
            raise UsageError(f"--data {folder} {problem}.", "Name the folder with test.jsonl.")
        self._folder, self._subset, self._fields = folder, subset, fields

    def __missing__(self, split: str) -> Any:
        import datasets
        import pyarrow

        files = split_files(self._folder, self._subset, split)
        every = (record for file in files for record in read_records(file, self._fields))
        records = list(up_to_the_limit(self._folder, every))
        keys = dict.fromkeys(key for record in records for key in record)
        _check_values(files[0], len(keys) * len(records))
        try:
            table = pyarrow.table({key: [record.get(key) for record in records] for key in keys})
        except (pyarrow.ArrowException, OverflowError, UnicodeError) as error:
            raise UsageError(f"{files[0]}: its records do not make a table ({error}).") from None
        self[split] = datasets.Dataset(table)
        return self[split]


def split_files(folder: Path, subset: str | None, split: str) -> list[Path]:
    """Finds SPLIT.jsonl and the like, or the shards of a hub repository's own layout."""
    name = re.escape(split)
    shard = re.compile(rf"{name}-\d+-of-(\d+)(-\w+)?", re.IGNORECASE)
    patterns = (re.compile(name, re.IGNORECASE), shard, re.compile(rf".+[-_.]{name}", re.I))
    try:
        places = [folder / inner for inner in (subset, "", "data") if inner is not None]
        listings = [sorted(place.iterdir()) for place in places if place.is_dir()]
    except OSError as error:
        raise UsageError(f"Cannot read --data {folder}: {error.strerror}.") from None
    for listing in listings:
        files = [f for f in listing if f.suffix.lower() in _SUFFIXES and f.name[0] != "."]
        for pattern in patterns:
            if not (found := [file for file in files if pattern.fullmatch(file.stem)]):
                continue
            numbered = shard.fullmatch(found[0].stem)
            wanted = int(numbered[1]) if numbered else 1
            if len(found) != wanted:
                raise UsageError(
                    f"{found[0].parent} should have {wanted} of the {split} split's files, "
                    f"but has {listed(file.name for file in found)}."
                )
            return found
    raise UsageError(
        f"--data {folder} has no file for the {split} split.",
        f"Name it {split}.jsonl. JSON, CSV, TSV and Parquet do too.",
    )


def read_records(path: Path, fields: Fields) -> list[Record]:
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        values = _table(path, fields)
    else:
        values = _parquet(path) if suffix == ".parquet" else _json(path)
    records = [
        _checked(f"{path}, {place}", value, fields)
        for place, value in up_to_the_limit(path, values)
    ]
    if not records:
        raise UsageError(f"{path} has no records.")
    return records


def _check_values(path: Path, count: int) -> None:
    if count > MAX_VALUES:
        raise UsageError(f"{path} makes a table of {count:,} values; the limit is {MAX_VALUES:,}.")


def _checked(place: str, value: Any, fields: Fields) -> Record:
    if not isinstance(value, dict):
        raise UsageError(f"{place}: expected an object, but found {str(value)[:40]!r}.")
    spelling = {field.lower(): field for field in fields}
    record: Record = {}
    for written, item in value.items():
        key = written if written in fields else spelling.get(written.strip().lower()) or written
        if key in record:
            raise UsageError(f"{place}: {key} is given twice.")
        record[key] = item
    for field in filter(fields.__getitem__, fields):
        if field not in record:
            raise UsageError(f"{place}: there is no {field}, only {listed(record) or 'nothing'}.")
        if record[field] is None:
            raise UsageError(f"{place}: {field} has no value.")
    return record


def _json(path: Path) -> Iterator[tuple[str, Any]]:
    text = read_text(path)
    # Without its brackets a JSON list reads like JSON Lines, and each item keeps its line.
    if text.lstrip().startswith("["):
        if not text.rstrip().endswith("]"):
            line = text.rstrip().count("\n") + 1
            raise UsageError(f"{path}, line {line}: cut off, for the list has no end.")
        text = text.replace("[", " ", 1).rstrip()[:-1]
    for line, value in json_values(path, [text], "Each record is one JSON object."):
        yield f"line {line}", value


def _table(path: Path, fields: Fields) -> Iterator[tuple[str, Any]]:
    lines = read_text(path).split("\n")
    # Spreadsheets put titles above the header. Those lines are blanked, to keep the numbering.
    wanted = {field.lower() for field in fields}
    words = ({cell.strip(' "') for cell in re.split("[,;\t]", line.lower())} for line in lines)
    header = next((number for number, cells in enumerate(words) if cells & wanted), 0)
    text = "\n" * header + "\n".join(lines[header:])
    first = text.lstrip().partition("\n")[0]
    # The module's own limit is less than one long prompt.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_BYTES))
    delimiter = max(",;\t", key=first.count)
    # Only the header can tell a space that pads from one that begins an answer.
    is_padded = f"{delimiter} " in first
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=is_padded, strict=True
    )
    names: list[str] = []
    line = 1
    try:
        for cells in reader:
            if not any(cell.strip() for cell in cells):
                pass
            elif not names:
                names = cells
                if len(set(filter(None, names))) < len(list(filter(None, names))):
                    raise UsageError(f"{path}, line {line}: two columns have the same name.")
            elif len(cells) != len(names):
                raise UsageError(
                    f"{path}, line {line}: {len(cells)} cells, under {len(names)} column names."
                )
            else:
                yield f"line {line}", {n: c or None for n, c in zip(names, cells, strict=True) if n}
            line = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"{path}, line {line}: cut off, or not CSV ({error}).") from None


def _parquet(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    rows: list[Record] = []
    with open_regular(path, MAX_PARQUET_BYTES) as file:
        try:
            parquet = pyarrow.parquet.ParquetFile(file, page_checksum_verification=True)
            _check_declared_size(path, parquet.metadata)
            # A long value that repeats is stored once, so only reading tells the size.
            size = 0
            for batch in parquet.iter_batches(_PARQUET_BATCH, use_threads=False):
                if (size := size + batch.nbytes) > MAX_PARQUET_BYTES:
                    raise too_large(f"{path}, unpacked,", MAX_PARQUET_BYTES)
                batch.validate(full=True)
                rows += batch.to_pylist()
            if len(rows) != parquet.metadata.num_rows:
                raise ValueError(f"it has {len(rows):,} of its {parquet.metadata.num_rows:,} rows")
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError, KeyError) as error:
            raise UsageError(f"{path} is cut off, or is not Parquet: {error}") from None
    for number, row in enumerate(rows, 1):
        yield f"row {number}", row


def _check_declared_size(path: Path, metadata: Any) -> None:
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    columns = [group.column(index) for group in groups for index in range(group.num_columns)]
    if metadata.num_rows > MAX_RECORDS:
        raise UsageError(f"{path} has more than the limit of {MAX_RECORDS:,} records.")
    if sum(column.total_uncompressed_size for column in columns) > MAX_PARQUET_BYTES:
        raise too_large(f"{path}, unpacked,", MAX_PARQUET_BYTES)
    _check_values(path, sum(column.num_values for column in columns))


def hub_splits(path: str, subset: str | None, arguments: dict[str, Any]) -> Any:
    """Asks the hub once, since `datasets` would retry for a long time before it tried its cache."""
    import datasets
    import huggingface_hub

    trouble = None
    if path not in _LOCAL_BUILDERS and not Path(path).exists():
        try:
            huggingface_hub.dataset_info(path, timeout=_HUB_SECONDS)
        except Exception as error:  # Transport errors are those of the client's HTTP library.
            trouble = error
    was_offline = datasets.config.HF_HUB_OFFLINE
    datasets.config.HF_HUB_OFFLINE = was_offline or trouble is not None
    arguments = {key: value for key, value in arguments.items() if key != "trust_remote_code"}
    try:
        return datasets.load_dataset(path, subset, **arguments)
    except Exception as error:
        cause = trouble or error
        reason = str(cause).strip().partition("\n")[0].rstrip(".").removesuffix(": None")
        raise UsageError(
            f"Cannot get the data set {path}: {reason or type(cause).__name__}.",
            "Give --data DIR, a folder with a file for each split, such as test.jsonl and "
            "train.jsonl.",
        ) from None
    finally:
        datasets.config.HF_HUB_OFFLINE = was_offline
