"""CUDA streams for work that must not queue behind the model's."""

import torch


def spare_stream(device: torch.device) -> "torch.cuda.Stream":
    """Returns a stream other than the current one. Call it once, on the model's thread.

    torch deals streams out of a ring of 32, which holds vLLM's own, and caches memory for each. A
    new stream for each use would in time be the model's, and hold memory that vLLM has not set
    aside.
    """
    stream = torch.cuda.Stream(device)
    return torch.cuda.Stream(device) if stream == torch.cuda.current_stream(device) else stream
