"""Faster float32 matrix products on a CPU, for the learner and the embedded server.

torch multiplies with MKL, which uses AVX-512 only on Intel's processors. torch also ships oneDNN,
which uses it on AMD's too, and is twice as fast there.
"""

import functools
import warnings

import torch
from torch import Tensor

# Below this many multiplications, a call to oneDNN costs more than it saves.
SMALLEST_PRODUCT = 2**21
# From this many weights on, it is faster even for the few rows of a decoding step.
SMALLEST_WEIGHT = 2**15
# Rows of a product that is only added to a sum, and so can stay in the processor's cache.
BLOCK_ROWS = 2048


@functools.cache
def use_onednn() -> torch.library.Library:
    """Replaces this process's CPU kernels for the products in linear layers and in the head."""
    # The cache keeps the library alive, and with it the registration.
    library = torch.library.Library("aten", "IMPL")
    if _gains_from_onednn():
        with warnings.catch_warnings(action="ignore"):  # torch warns of any replaced kernel.
            library.impl("mm", matmul, "CPU")
            library.impl("addmm_", add_matmul, "CPU")
    return library


def for_few_rows(weight: Tensor) -> Tensor:
    """A linear layer's weight, stored column by column, which oneDNN and MKL read faster."""
    return weight.T.contiguous().T if weight.is_cpu and weight.dtype == torch.float32 else weight


def _gains_from_onednn() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and not torch.cuda.is_available()


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, of two matrices."""
    if not _suits_onednn(left, right):
        return torch.mm(left, right, out=left.new_empty(0))
    # A transposed left factor, as in a weight's gradient, is copied first. So copy the smaller.
    if left.T.is_contiguous() and right.numel() + len(left) * right.shape[1] < left.numel():
        return _linear(right.T, left).T.contiguous()
    return _linear(left, right.T)


def add_matmul(
    total: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    """`total.addmm_`: sets `total` to `beta * total + alpha * left @ right`."""
    if beta != 1 or not _suits_onednn(left, right):
        return torch.addmm(total, left, right, beta=beta, alpha=alpha, out=total)
    for sums, rows in zip(total.split(BLOCK_ROWS), left.split(BLOCK_ROWS), strict=True):
        sums.add_(matmul(rows, right), alpha=alpha)
    return total


def _linear(rows: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    return (
        left.dtype == right.dtype == torch.float32
        and left.numel() > 0
        and (right.numel() >= SMALLEST_WEIGHT or len(left) * right.numel() >= SMALLEST_PRODUCT)
        # oneDNN has no fast kernel for other strides.
        and (right.is_contiguous() or right.T.is_contiguous())
    )
