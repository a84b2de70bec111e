from itertools import pairwise

import pytest
import torch

from learner import attention

LENGTHS = [2, 5, 5, 9]


def inputs(device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    tensors = [torch.randn(21, heads, 32).to(device, dtype).requires_grad_() for heads in (6, 2, 2)]
    bounds = torch.tensor([0, 2, 7, 12, 21], dtype=torch.int32).to(device)
    return *tensors, attention.Layout(None, None, LENGTHS, bounds)


def documented_kernel(q, k, v, bounds_q, bounds_k, max_q, max_k, *, scale, window_size):
    """What `varlen_attn` promises, with only the arguments that every supported torch has."""
    assert bounds_q.dtype == torch.int32 and bounds_q.equal(bounds_k)
    assert max_q == max_k == max(LENGTHS)
    left, right = window_size
    outputs = []
    for a, b in pairwise(bounds_q.tolist()):
        ahead = torch.arange(b - a)[None] - torch.arange(b - a)[:, None]
        visible = (ahead <= right) & ((ahead >= -left) | (left == -1))
        scores = torch.einsum("qhd,khd->hqk", q[a:b], k[a:b]) * scale
        weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, v[a:b]))
    return torch.cat(outputs)


@pytest.mark.parametrize("window", [None, 1, 3])
def test_kernel_is_asked_for_the_same_attention_as_the_loop(monkeypatch, window):
    monkeypatch.setattr(attention, "varlen_attn", documented_kernel)
    arguments = *inputs(), 0.3, window
    torch.testing.assert_close(attention.flash(*arguments), attention.by_length(*arguments))


def test_torch_accepts_the_kernel_call():
    q, k, v, layout = inputs("meta", torch.bfloat16)
    attention.flash(q, k, v, layout, 0.3, 3).sum().backward()
    assert k.grad.shape == k.shape


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("window", [None, 3])
def test_kernel_matches_the_loop(window):
    results = []
    for attend, dtype in [(attention.flash, torch.bfloat16), (attention.by_length, torch.float32)]:
        q, k, v, layout = inputs("cuda", dtype)
        output = attend(q, k, v, layout, 0.1, window)
        output.square().sum().backward()
        results.append([x.float() for x in (output, q.grad, k.grad, v.grad)])
    for ours, expected in zip(*results, strict=True):
        assert (ours - expected).norm() < 0.03 * expected.norm()
