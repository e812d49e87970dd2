"""Seeded operands, and the part of a large result that is checked."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# Drawing random numbers would take longer than the operator, so a large tensor repeats this many.
# It is prime, so that no two rows of a real shape repeat each other.
_PERIOD = 262_147
_REFERENCE_MULTIPLY_ADDS = 3 * 10**8
_REFERENCE_ELEMENTS = 12 * 10**6
RESULT_COPIES = 8  # how many copies of a sampled result it takes to judge it


def filled(
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    seed: int,
    values: Sequence[float] = (-1.0, 1.0),
) -> Tensor:
    """A tensor of seeded values, uniform between the two `values`."""
    count = math.prod(shape)
    low, high = values
    generator = torch.Generator().manual_seed(seed)
    unit = torch.rand(min(count, _PERIOD), generator=generator, dtype=torch.float32, device="cpu")
    return repeated((low + (high - low) * unit).to(device, dtype), shape)


def repeated(period: Tensor, shape: Sequence[int]) -> Tensor:
    """A tensor of that shape, which holds the values of `period` over and over."""
    count = math.prod(shape)
    flat = period.new_empty(count)
    if not count:
        return flat.view(tuple(shape))
    whole = count - count % len(period)
    flat[:whole].view(-1, len(period)).copy_(period)
    flat[whole:] = period[: count - whole]
    return flat.view(tuple(shape))


def upstream_gradient(count: int, seed: int = 0) -> Tensor:
    """Values of either sign and from 0.5 to 2 in size, so that they hide no error of a gradient."""
    generator = torch.Generator().manual_seed(seed)
    drawn = min(count, _PERIOD)
    sizes = torch.empty(drawn, dtype=torch.float64).uniform_(0.5, 2, generator=generator)
    return repeated(sizes * (2 * torch.randint(2, (drawn,), generator=generator) - 1), [count])


def sample_sizes(sizes: dict[str, int], cost: Callable[..., tuple[int, int]]) -> dict[str, int]:
    """Halves the largest of the sizes until the float64 reference is cheap, leaving at least 2.

    `cost` takes them as keywords, and gives the reference's multiply-adds and elements.
    """
    sizes = dict(sizes)
    while max(sizes.values()) > 2:
        multiply_adds, elements = cost(**sizes)
        if multiply_adds <= _REFERENCE_MULTIPLY_ADDS and elements <= _REFERENCE_ELEMENTS:
            break
        largest = max(sizes, key=lambda axis: sizes[axis])
        sizes[largest] = (sizes[largest] + 1) // 2
    return sizes


def sample_indices(size: int, count: int) -> Tensor:
    """`count` seeded indices of an axis, with both ends, where kernels handle remainders."""
    if count >= size:
        return torch.arange(size)
    inner = torch.randperm(size - 2, generator=torch.Generator().manual_seed(size))[: count - 2]
    return torch.cat([torch.tensor([0]), inner.sort().values + 1, torch.tensor([size - 1])])


def take(tensor: Tensor, *indices: Tensor | None) -> Tensor:
    """In float64, each combination of these indices on the leading axes. None is a whole axis."""
    axes = [
        torch.arange(tensor.shape[axis]) if chosen is None else chosen
        for axis, chosen in enumerate(indices)
    ]
    return tensor[torch.meshgrid(*axes, indexing="ij")].cpu().double()
