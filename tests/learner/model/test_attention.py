from itertools import pairwise

import numpy as np
import pytest
import torch

from rollstream.learner.model import attention
from rollstream.learner.model.policy import layout_of
from rollstream.learner.packing import TOKEN_FIELDS, Sample, pack

# Replies that are longer and shorter than their prefix, of equal shapes, and of a single query.
SPANS, LENGTHS = [2, 5, 3, 1, 3, 9, 7, 150, 140], [2, 5, 7, 5, 7, 9, 9, 170, 400]


def inputs(device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    shapes = [(sum(SPANS), 6, 32), (sum(LENGTHS), 2, 32), (sum(LENGTHS), 2, 32)]
    tensors = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]
    bounds = [torch.tensor(np.cumsum([0, *each])).int().to(device) for each in (SPANS, LENGTHS)]
    return *tensors, attention.Layout(None, SPANS, LENGTHS, *bounds, None, None)


def documented_kernel(q, k, v, bounds_q, bounds_k, max_q, max_k, *, scale, window_size, **grouped):
    """FlashAttention 2: query i sees keys i + keys - queries - left to the same + right."""
    assert bounds_q.dtype == bounds_k.dtype == torch.int32 and set(grouped) <= {"enable_gqa"}
    assert (max_q, max_k) == (bounds_q.diff().max(), bounds_k.diff().max())
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    left, right = window_size
    outputs = []
    for (a, b), (c, d) in zip(pairwise(bounds_q), pairwise(bounds_k), strict=True):
        ahead = torch.arange(c - d, 0)[None] - torch.arange(a - b, 0)[:, None]
        visible = (ahead <= right) & ((ahead >= -left) | (left == -1))
        scores = torch.einsum("qhd,khd->hqk", q[a:b], k[c:d]) * scale
        weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, v[c:d]))
    return torch.cat(outputs)


@pytest.mark.parametrize("window", [None, 1, 3, 8])
def test_kernel_is_asked_for_the_same_attention_as_the_loop(monkeypatch, window):
    monkeypatch.setattr(attention, "varlen_attn", documented_kernel)
    arguments = *inputs(), 0.3, window
    torch.testing.assert_close(attention.flash(*arguments), attention.by_shape(*arguments))


@pytest.mark.parametrize("window", [None, 1, 8, 100, 200])
@pytest.mark.parametrize(("short", "queries"), [(0, 128), (2048, 128), (2048, 4)])
def test_loop_has_the_same_gradients_with_and_without_blocks(monkeypatch, short, queries, window):
    monkeypatch.setattr(attention, "varlen_attn", documented_kernel)
    monkeypatch.setattr(attention, "SHORT_SEQUENCE", short)
    monkeypatch.setattr(attention, "CPU_QUERIES", queries)
    results = []
    for attend in (attention.flash, attention.by_shape):
        q, k, v, layout = inputs()
        output = attend(q, k, v, layout, 0.3, window)
        results.append([output, *torch.autograd.grad(output, (q, k, v), torch.randn(q.shape))])
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-5)


def test_torch_accepts_the_kernel_call_and_saves_no_copy_of_keys_for_each_query_head():
    q, k, v, layout = inputs("meta", torch.bfloat16)
    output = attention.flash(q, k, v, layout, 0.3, 3)
    assert [x.shape for x in output.grad_fn.saved_tensors[:3]] == [q.shape, k.shape, v.shape]
    output.sum().backward()
    assert k.grad.shape == k.shape


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("window", [None, 3])
def test_kernel_matches_the_loop(window):
    results = []
    for attend, dtype in [(attention.flash, torch.bfloat16), (attention.by_shape, torch.float32)]:
        q, k, v, layout = inputs("cuda", dtype)
        output = attend(q, k, v, layout, 0.1, window)
        output.square().sum().backward()
        results.append([x.float() for x in (output, q.grad, k.grad, v.grad)])
    for ours, expected in zip(*results, strict=True):
        assert (ours - expected).norm() < 0.03 * expected.norm()


def test_no_size_that_a_graph_reads_is_one_for_a_single_token():
    token = np.array([5], np.int32)
    fields = dict.fromkeys(TOKEN_FIELDS, np.zeros(1, np.float32))
    micro = pack([Sample(token, np.array([0]), token, fields, shared=n) for n in (0, 1, 1)])
    layout = layout_of(micro, torch.device("cpu"))
    assert len(micro.token_ids) == len(layout.gather) == layout.longest_span == 2
    assert micro.predictors.tolist() == [0, 0, 0]
    assert micro.uses().tolist() == [3, 0]
