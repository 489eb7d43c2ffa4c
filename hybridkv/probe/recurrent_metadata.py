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
    return StateIndices(decode, other, _decode_flags(metadata) if is_mixed else None)


def _decode_flags(metadata: Any) -> list[bool]:
    if metadata.spec_sequence_masks_cpu is not None:
        return list(metadata.spec_sequence_masks_cpu.tolist())
    # Kimi K3 keeps no mask, so its rows are ordered by where their first tokens are in the batch.
    decodes = metadata.spec_token_indx[metadata.spec_query_start_loc[:-1]]
    others = metadata.non_spec_token_indx
    if metadata.non_spec_query_start_loc is not None:
        others = others[metadata.non_spec_query_start_loc[:-1]]
    return list((torch.cat([decodes, others]).argsort() < len(decodes)).tolist())


def checkpoints(metadata: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Returns an offset and a block for each row that is not a decode row, if any is saved."""
    saved = getattr(metadata, "checkpoint_meta", None) or getattr(metadata, "checkpoint", None)
    return saved and (saved.checkpoint_offsets, saved.state_indices)
