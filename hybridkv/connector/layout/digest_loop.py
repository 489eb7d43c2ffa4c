"""The digests of `digest.py` in host memory: one compiled loop, which reads the pages in place.

One call covers any set of layers and runs without the GIL, so it goes on beside a read from P and
beside the engine's own Python.
"""

from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

# The columns of a job, which is one part of one layer. Addresses and strides are in bytes.
JOB = np.dtype(
    [
        (name, np.int64)
        for name in (
            *("layer", "group", "recurrent", "address", "word_bytes", "words", "grain", "sets"),
            *("positions", "kernel_blocks", "kernel_stride", "position_stride", "unit_stride"),
        )
    ]
)


@intrinsic
def _pointer(_: Any, address: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return numba.types.voidptr(address), build


def in_halves(keys: np.ndarray) -> np.ndarray:
    """Returns two rows of int32, such that a key is its first plus its second times 2**32.

    AVX2 has no product of 64-bit numbers, and two of 32 bits are faster than its substitute.
    """
    low = keys.astype(np.int32)
    return np.stack([low, ((keys - low) >> 32).astype(np.int32)])


@numba.njit(inline="always")
def _sum_of_set(job: Any, address: int, word: Any, word_keys: Any, unit_keys: Any) -> int:
    """Of the cells of one position and `grain` units."""
    total, low, high = 0, word_keys[0], word_keys[1]
    if job.words == 1:
        # A conv tap is one word, for which the loop below would spend its time on setting up.
        for unit in range(job.grain):
            cell = numba.carray(_pointer(address + unit * job.unit_stride), 1, word)
            total += cell[0] * unit_keys[unit]
        return total * (low[0] + (high[0] << 32))
    for unit in range(job.grain):
        cell = numba.carray(_pointer(address + unit * job.unit_stride), job.words, word)
        of_low, of_high = 0, np.int32(0)
        for index in range(job.words):
            of_low += cell[index] * low[index]
            of_high = np.int32(of_high + cell[index] * high[index])
        total += (of_low + (of_high << 32)) * unit_keys[unit]
    return total


# Compiling takes seconds, so numba keeps the result on disk for the next engine.
@numba.njit(nogil=True, cache=True, error_model="numpy")
def add_sums(
    jobs: Any,
    is_wanted: Any,
    live_tokens: Any,
    tables: Any,
    word_keys: Any,
    position_keys: Any,
    unit_keys: Any,
    run_tokens: int,
    starts: Any,
    out: Any,
) -> None:
    """Adds the digests of the wanted layers to `out`, each job's from its entry of `starts`.

    `word_keys` are `in_halves`. `tables` has a row for each cache group, which begins with its
    first live block. No bounds are checked.
    """
    no_keys = np.ones(1, np.int64)
    for number, job in enumerate(jobs):
        if not is_wanted[job.layer]:
            continue
        start, stop = live_tokens[job.group, 0], live_tokens[job.group, 1]
        run, keys = run_tokens, no_keys
        if job.recurrent:
            start, stop, run, keys = 0, job.positions, job.positions, unit_keys
        first_column = start // job.positions // job.kernel_blocks
        row, in_run = starts[number], start % run
        for index in range(start // job.positions, -(-stop // job.positions)):
            column, within = divmod(index, job.kernel_blocks)
            block = tables[job.group, column - first_column] * job.kernel_blocks + within
            page, first = job.address + block * job.kernel_stride, index * job.positions
            for slot in range(max(start - first, 0), min(stop - first, job.positions)):
                for unit_set in range(job.sets):
                    at = page + slot * job.position_stride + unit_set * job.grain * job.unit_stride
                    if job.word_bytes == 4:
                        total = _sum_of_set(job, at, np.int32, word_keys, keys)
                    elif job.word_bytes == 2:
                        total = _sum_of_set(job, at, np.int16, word_keys, keys)
                    else:
                        total = _sum_of_set(job, at, np.int8, word_keys, keys)
                    out[row + unit_set] += total * position_keys[in_run]
                in_run += 1
                if in_run == run:
                    row, in_run = row + job.sets, 0
