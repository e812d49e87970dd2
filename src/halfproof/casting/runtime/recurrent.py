"""Keeps a cast RNN, GRU or LSTM on cuDNN's fast path."""

import torch


def flatten_rnns(model: torch.nn.Module) -> None:
    """Puts each RNN's weights in one buffer, or cuDNN would copy them into one in every call."""
    for rnn in model.modules():
        if not (isinstance(rnn, torch.nn.RNNBase) and next(rnn.parameters()).is_cuda):
            continue
        # PyTorch runs BF16 on cuDNN 9.13 and later, but flattens only the dtypes in this set.
        accepted = torch.backends.cudnn.CUDNN_TENSOR_DTYPES
        is_recent = (torch.backends.cudnn.version() or 0) >= 91300
        has_bf16 = is_recent and torch.cuda.is_bf16_supported(including_emulation=False)
        added = {torch.bfloat16} - accepted if has_bf16 else set()
        accepted.update(added)
        try:
            rnn.flatten_parameters()
        finally:
            accepted.difference_update(added)
