"""Reads which rows of a batch go to which of a recurrent layer's kernels."""

from typing import Any, NamedTuple

import torch


class StateIndices(NamedTuple):
    """A batch has rows for the decode kernels, which also verify drafts, and other rows."""

    decode: torch.Tensor | None
    other: torch.Tensor | None
    is_decode: list[bool] | None = None
    """Whether each row is a decode row. If None, the decode rows come first."""

    def rows(self) -> tuple[list[int], list[int]]:
        """Returns the batch's row for each entry of `decode`, and for each of `other`."""
        decodes, others = (0 if tensor is None else len(tensor) for tensor in self[:2])
        flags = self.is_decode or [row < decodes for row in range(decodes + others)]
        return (
            [row for row, flag in enumerate(flags) if flag],
            [row for row, flag in enumerate(flags) if not flag],
        )


def state_indices(metadata: Any) -> StateIndices:
    if hasattr(metadata, "state_indices_tensor_d"):
        return StateIndices(metadata.state_indices_tensor_d, metadata.state_indices_tensor_p)
    decode, other = metadata.spec_state_indices_tensor, metadata.non_spec_state_indices_tensor
    # Gated DeltaNet takes the two kinds of row in any order.
    is_mixed = decode is not None and other is not None
    flags = metadata.spec_sequence_masks_cpu.tolist() if is_mixed else None
    return StateIndices(decode, other, flags)


def checkpoints(metadata: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Returns an offset and a block for each row that is not a decode row, if any is saved."""
    saved = getattr(metadata, "checkpoint_meta", None) or getattr(metadata, "checkpoint", None)
    return saved and (saved.checkpoint_offsets, saved.state_indices)
