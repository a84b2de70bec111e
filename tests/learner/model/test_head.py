"""The chunked head against plain autograd, whether it keeps a chunk's derivative or not."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from rollstream.learner.model import head as module
from rollstream.learner.model.head import Head

TOKENS, WIDTH, VOCABULARY, RANK, CAP, SCALE, TEMPERATURE = 11, 8, 50, 2, 3.0, 0.5, 0.7
ALL_BYTES = 4 * TOKENS * VOCABULARY


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setitem(module.CHUNK_LOGITS, "cpu", 2 * VOCABULARY)
    torch.manual_seed(0)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kept_bytes", [1, ALL_BYTES // 2, ALL_BYTES])
def test_gradient_is_autograds_for_a_loss_that_couples_tokens(monkeypatch, kept_bytes, compiled):
    monkeypatch.setitem(module.KEPT_BYTES, "cpu", kept_bytes)
    shapes = (TOKENS, WIDTH), (VOCABULARY, WIDTH), (VOCABULARY,), (RANK, WIDTH), (VOCABULARY, RANK)
    leaves = hidden, weight, bias, a, b = [torch.randn(s, requires_grad=True) for s in shapes]
    targets, banned = torch.randint(2, VOCABULARY, (TOKENS,)), [0, 1]
    head = Head(SimpleNamespace(final_logit_softcapping=CAP, logit_scale=SCALE))
    head.low_rank = a, b
    if compiled:
        head._softmax = torch.compile(module._softmax, backend="eager", dynamic=True)
    logp, entropy = head(hidden, weight, bias, targets, TEMPERATURE, banned=banned)

    z = CAP * torch.tanh(SCALE * (hidden @ (weight + b @ a).T + bias) / CAP) / TEMPERATURE
    plain = torch.distributions.Categorical(logits=z[:, 2:])
    expected = plain.log_prob(targets - 2)
    torch.testing.assert_close((logp, entropy), (expected, plain.entropy()))
    ours, theirs = (torch.autograd.grad(x.cumsum(0).sin().sum(), leaves) for x in (logp, expected))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("used", [("logp",), ("entropy",), ("logp", "entropy")], ids="-".join)
def test_further_targets_and_the_entropy_have_autograds_gradient(used, compiled):
    shapes = (TOKENS, WIDTH), (VOCABULARY, WIDTH), (VOCABULARY,), (RANK, WIDTH), (VOCABULARY, RANK)
    leaves = hidden, weight, bias, a, b = [torch.randn(s, requires_grad=True) for s in shapes]
    # So few ids that a row often has one twice.
    targets = torch.randint(2, 7, (TOKENS, 3))
    head = Head(SimpleNamespace(final_logit_softcapping=CAP, logit_scale=SCALE))
    head.low_rank = a, b
    if compiled:
        head._gradient = torch.compile(module._gradient, backend="eager", dynamic=True)
    logp, entropy = head(hidden, weight, bias, targets, TEMPERATURE, banned=[0, 1])

    z = CAP * torch.tanh(SCALE * (hidden @ (weight + b @ a).T + bias) / CAP) / TEMPERATURE
    plain = torch.distributions.Categorical(logits=z[:, 2:])
    outputs = {
        "logp": (logp, plain.logits.gather(1, targets - 2)),
        "entropy": (entropy, plain.entropy()),
    }
    for pair in outputs.values():
        torch.testing.assert_close(*pair)
    ours, theirs = (
        torch.autograd.grad(sum(outputs[name][side].sin().sum() for name in used), leaves)
        for side in (0, 1)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def test_a_real_vocabulary_keeps_six_digits_of_logprobs_and_entropy():
    logits = 20 + 5 * torch.randn(64, 50_000)
    exact = torch.distributions.Categorical(logits=logits.double())
    targets = exact.sample()
    logp, entropy, _ = module._softmax(logits, targets, None, torch.tensor(1.0), None, None)
    expected = exact.log_prob(targets).float(), exact.entropy().float()
    torch.testing.assert_close((logp, entropy), expected, rtol=0, atol=4e-6)


@pytest.mark.parametrize(("kept_bytes", "products"), [(ALL_BYTES, 2), (1, 3)])
def test_logits_are_computed_again_only_past_the_limit(monkeypatch, kept_bytes, products):
    monkeypatch.setitem(module.KEPT_BYTES, "cpu", kept_bytes)
    hidden, frozen = torch.randn(TOKENS, WIDTH, requires_grad=True), torch.randn(VOCABULARY, WIDTH)
    with FlopCounterMode(display=False) as counter:
        logp, _ = Head(SimpleNamespace())(hidden, frozen, None, torch.arange(TOKENS), 1.0)
        logp.sum().backward()
    assert counter.get_total_flops() == products * 2 * TOKENS * WIDTH * VOCABULARY
