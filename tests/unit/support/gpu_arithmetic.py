"""What a GPU's kernels compute, rounding by rounding, on the CPU."""

import numpy as np
import torch
import torch.nn.functional as F

# Products added in one step, and the bits kept beyond FP32's 24 while they are aligned.
TENSOR_CORES = {"V100": (4, 0), "T4": (4, 1), "A100": (8, 1), "H100": (16, 2)}


def tensor_core_sums(terms, block, extra_bits, total_dtype=np.float32):
    """Sums the last axis. Each step aligns its addends to the largest, and cuts towards zero."""
    total = np.zeros(terms.shape[:-1])
    for start in range(0, terms.shape[-1], block):
        addends = np.concatenate([total[..., None], terms[..., start : start + block]], -1)
        unit = np.ldexp(1.0, np.frexp(np.abs(addends).max(-1))[1] - 24 - extra_bits)
        fraction, exponent = np.frexp(np.trunc(addends / unit[..., None]).sum(-1) * unit)
        total = np.ldexp(np.trunc(fraction * 2**24), exponent - 24).astype(total_dtype)
    return torch.from_numpy(total).float()


_POINTS = [0, 1, -1, 2, -2, 1 / 2, -1 / 2, 3 / 4, -3 / 4, 4 / 3, -4 / 3, 4]


def winograd_matrices(outputs, taps):
    """F(outputs, taps) is `A.T @ ((G @ filter) * (B.T @ tile))`, by Toom and Cook's method."""
    size = outputs + taps - 1
    points = torch.tensor(_POINTS[: size - 1], dtype=torch.float64)

    def powers(count):  # the last row is the point at infinity
        return torch.cat([points[:, None] ** torch.arange(count), torch.eye(count)[-1:].double()])

    a, g, b = powers(outputs), powers(taps), powers(size).inverse()
    scale = b.norm(dim=0) / 4  # keeps a transformed tile within FP16's range
    return a, g * scale[:, None], b / scale


def winograd(x, weight, outputs, stored=torch.float32, total_dtype=torch.float32):
    """An unpadded correlation. The three transformed tensors are rounded to `stored`."""
    taps = weight.shape[-1]
    a, g, b = (matrix.float() for matrix in winograd_matrices(outputs, taps))
    height, width = (size - taps + 1 for size in x.shape[2:])
    tiles = F.pad(x.float(), [0, -width % outputs, 0, -height % outputs])
    tiles = tiles.unfold(2, len(b), outputs).unfold(3, len(b), outputs)
    data, filters = (b.T @ tiles @ b).to(stored), (g @ weight.float() @ g.T).to(stored)
    total = _by_channel(data.float(), filters.float()[:, :, None, None], total_dtype)
    y = a.T @ total.to(stored).float() @ a
    return y.transpose(3, 4).flatten(4).flatten(2, 3)[..., :height, :width]


def winograd_filter_gradient(x, dy, tile, stored=torch.float32, total_dtype=torch.float32):
    """The same, with each tile of the upstream gradient as a filter."""
    taps = x.shape[-1] - dy.shape[-1] + 1
    spare = [0, -dy.shape[3] % tile, 0, -dy.shape[2] % tile]

    def as_channels(tensor, size):
        tiles = F.pad(tensor, spare).unfold(2, size, tile).unfold(3, size, tile)
        return tiles.transpose(0, 1).flatten(1, 3)

    tiles = as_channels(x, tile + taps - 1), as_channels(dy, tile)
    return winograd(*tiles, taps, stored, total_dtype).transpose(0, 1)


def fft(x, weight, total_dtype=torch.float32):
    """An unpadded correlation, in FP32."""
    size = [1 << (each - 1).bit_length() for each in x.shape[2:]]
    data, filters = (torch.fft.rfft2(each.float(), size) for each in (x, weight))
    y = torch.fft.irfft2(_by_channel(data, filters.conj(), total_dtype), size)
    return y[..., : x.shape[2] - weight.shape[2] + 1, : x.shape[3] - weight.shape[3] + 1]


def _by_channel(data, filters, total_dtype):
    total = 0
    for channel in range(data.shape[1]):
        total = total + data[:, None, channel] * filters[None, :, channel]
        parts = torch.view_as_real(total) if total.is_complex() else total
        parts.copy_(parts.to(total_dtype))
    return total
