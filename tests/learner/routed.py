"""Groups with the sampler's experts, and their gradient by plain transformers."""

from functools import partial

import numpy as np
import torch

from rollstream.schemas.messages import NOT_SAMPLED, Routing
from tests.learner.reference import (
    gradients,
    plain_backward,
    plain_model,
    random_groups,
    random_trees,
)

LAYERS, EXPERTS, CHOSEN, COEF = 2, 4, 2, 0.7
ROUTED = dict(replay_routing=True, balance_coef=COEF)


def segments_of(groups):
    return [part for each in groups for made in each.trajectories for part in made.segments]


def routed_groups():
    """Most equal prefixes have equal experts, to some depth. Some segments have few, or none."""
    groups = random_groups() + random_trees(segments=3)
    for number, part in enumerate(segments_of(groups)):
        ids = np.frombuffer(part.token_ids, "<i4")[:-1]
        differs_from = 0 if number % 7 == 0 else number if number % 2 else len(ids)
        seeds = [(int(token), place, place >= differs_from) for place, token in enumerate(ids)]
        scores = np.stack([np.random.default_rng(s).random((LAYERS, EXPERTS)) for s in seeds])
        rows = scores.argsort()[..., :CHOSEN].astype("u1")[: -2 if number % 5 == 3 else None]
        part.routing = None if number == 6 else Routing(LAYERS, CHOSEN, 1, rows.tobytes())
    return groups


def _trained_length(part):
    """The tokens up to the last one that predicts a token in the loss."""
    versions = np.frombuffer(part.versions, "<i4")
    kept = np.flatnonzero(versions != NOT_SAMPLED)
    return part.start + kept[-1] if len(kept) else 0


def plain_routed(path, replays=True, coef=COEF):
    """The gradient and the experts' metrics of `routed_groups`, for a model of Qwen3's kind."""
    model, groups = plain_model(path), routed_groups()
    parts, seen = segments_of(groups), [[] for _ in range(LAYERS)]

    def route(layer, router, _, output):
        # `plain_backward` runs the segments in turn.
        part, probabilities, chosen = parts[len(seen[layer])], output[0].softmax(-1), output[2]
        raw = np.frombuffer(part.routing.ids if part.routing else b"", "u1").astype(int)
        recorded = torch.tensor(raw).view(-1, LAYERS, CHOSEN)[:, layer]
        if replays:
            chosen = torch.cat([recorded, chosen[len(recorded) :]])
        end = _trained_length(part)
        pairs = zip(recorded[:end].tolist(), chosen.tolist(), strict=False)
        seen[layer].append((probabilities[:end], chosen[:end], [{*a} != {*b} for a, b in pairs]))
        weights = probabilities.gather(1, chosen)
        total = weights.sum(1, keepdim=True) if router.norm_topk_prob else 1
        return output[0], weights / total, chosen

    for number, layer in enumerate(model.model.layers):
        layer.mlp.gate.register_forward_hook(partial(route, number))
    plain_backward(model, groups)
    # Once more, since the first graph is gone.
    seen = [[] for _ in range(LAYERS)]
    for part in parts:
        model(torch.tensor([np.frombuffer(part.token_ids, "<i4").tolist()]), use_cache=False)
    probabilities, chosen, differs = zip(*(zip(*each, strict=True) for each in seen), strict=True)
    counts = torch.stack([torch.cat(c).flatten().bincount(minlength=EXPERTS) for c in chosen])
    shares = counts / counts.sum(1, keepdim=True)
    means = torch.stack([torch.cat(each).mean(0) for each in probabilities])
    balance = EXPERTS * (shares * means).sum(1).mean()
    (coef * balance).backward()
    by_token = np.array([np.concatenate(each) for each in differs]).any(0)
    return gradients(model), {
        "expert_load_max": EXPERTS * shares.max().item(),
        "expert_load_spread": (EXPERTS * shares).std(1, correction=0).mean().item(),
        "idle_expert_share": (counts == 0).float().mean().item(),
        "routing_known_share": len(by_token) / sum(map(_trained_length, parts)),
        "routing_mismatch": by_token.mean(),
    } | ({"balance_loss": balance.item()} if coef else {})
