"""Brings about in the engine core what no client could time: a full pool, and an abort."""

from typing import Any


def withhold(pool: Any, keep: int) -> list[Any]:
    """Takes all but `keep` free blocks. It leaves both ends, where wrong arithmetic shows most."""
    blocks = sorted(pool.get_new_blocks(pool.get_num_free_blocks()), key=lambda b: b.block_id)
    spare = slice(keep - keep // 2, max(len(blocks) - keep // 2, 0))
    withheld = blocks[spare]
    del blocks[spare]
    pool.free_blocks(blocks)
    return withheld


def abort(core: Any, request: Any) -> None:
    """Ends the request as if its client had hung up during the step that is being planned."""
    core.aborts_queue.put_nowait([request.request_id])
    core._send_abort_outputs([request])
