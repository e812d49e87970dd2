"""The same values, laid out in memory in the ways that slicing and transposing leave them."""

import math

import torch
from torch import Tensor

# The fewest dimensions with which each differs from a dense tensor.
LAYOUTS = {"transposed": 2, "strided": 1, "sliced": 1}


def laid_out(tensor: Tensor, layout: str | None) -> Tensor:
    """A copy, through which gradients flow back to `tensor`.

    transposed: its last two dimensions are swapped in memory.
    strided: it is every other element of a tensor twice as wide.
    sliced: it is cut from a wider tensor, so its rows have gaps and start at unaligned addresses.
    """
    if layout is None or tensor.dim() < LAYOUTS[layout]:
        return tensor.clone()
    if layout == "transposed":
        return tensor.mT.clone(memory_format=torch.contiguous_format).mT
    *outer, width = tensor.shape
    # A kernel that reads a gap gets NaN, or else an index that cannot send it out of bounds.
    gap = math.nan if tensor.is_floating_point() else 0
    if layout == "strided":
        view = tensor.new_full((*outer, 2 * width), gap)[..., ::2]
    else:
        view = tensor.new_full((*outer, width + 3), gap)[..., 1 : 1 + width]
    return view.copy_(tensor)
