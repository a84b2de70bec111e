import subprocess
import sys

import pytest
import torch

from rollstream.common.matmul import BLOCK_ROWS, add_matmul, matmul


def integers(rows, columns):
    """Their sums of products are exact in float32, and in nothing narrower."""
    return torch.randint(-300, 300, (rows, columns)).float()


LAYOUTS = {
    "rows": integers,
    "columns": lambda rows, columns: integers(columns, rows).T,
    "gaps": lambda rows, columns: integers(rows, 2 * columns)[:, ::2],
    "repeated": lambda rows, columns: integers(1, columns).expand(rows, columns),
    "offset": lambda rows, columns: integers(rows + 3, columns)[3:],
}
SHAPES = [
    *((0, 64, 64), (0, 64, 2**11), (3, 5, 7), (1, 64, 2**11), (2048, 1, 1024)),
    *((BLOCK_ROWS + 9, 33, 65), (1024, 128, 16)),
]

TRAIN_A_LAYER = """
import torch
from rollstream.common.matmul import use_onednn

def gradients():
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(128, 256), torch.nn.Linear(256, 64, bias=False))
    inputs = torch.randn(2, 150, 128, requires_grad=True)
    layers(inputs).square().sum().backward()
    return [inputs.grad, *(each.grad for each in layers.parameters())]

plain = gradients()
use_onednn()
with torch.profiler.profile() as profile:
    torch.testing.assert_close(gradients(), plain, atol=1e-3, rtol=1e-4)
is_used = any("mkldnn" in event.name for event in profile.events())
has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
assert is_used == (has_avx512 and not torch.cuda.is_available())
"""


@pytest.mark.parametrize("right_layout", LAYOUTS)
@pytest.mark.parametrize("left_layout", LAYOUTS)
def test_products_are_exact_for_any_strides(left_layout, right_layout):
    torch.manual_seed(0)
    for rows, inner, columns in SHAPES:
        left, right = LAYOUTS[left_layout](rows, inner), LAYOUTS[right_layout](inner, columns)
        exact, start = (left.double() @ right.double()).float(), integers(rows, columns)
        assert torch.equal(matmul(left, right), exact)
        for beta in (1, 3):
            total = start.clone()
            add_matmul(total, left, right, beta=beta, alpha=2)
            assert torch.equal(total, beta * start + 2 * exact)


def test_linear_layers_have_the_same_gradients_with_the_replaced_kernels():
    subprocess.run([sys.executable, "-c", TRAIN_A_LAYER], check=True)
