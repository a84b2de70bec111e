"""Groups with sampling masks and a teacher's logprobs, and their gradient by plain transformers."""

import math
import statistics

import numpy as np
import torch

from rollstream.schemas.messages import NOT_SAMPLED
from tests.learner.reference import (
    TEMPERATURE,
    gradients,
    plain_model,
    random_groups,
)

TAUGHT = dict(loss="cispo", clip_high=1e6, teacher_coef=0.3)


def taught_groups():
    """With each token's mask and teacher's logprob, by segment. Some have none, as in old logs."""
    random, groups, facts = np.random.default_rng(1), random_groups(), {}
    segments = [s for each in groups for made in each.trajectories for s in made.segments]
    for number, segment in enumerate(segments):
        reply = np.frombuffer(segment.token_ids, "<i4")[segment.start :].tolist()
        masks, teacher = [[] for _ in reply], [None] * len(reply)
        if number % 3:
            stored = len(reply) - number % 2
            for i in np.flatnonzero(random.random(stored) < 0.8):
                masks[i] = sorted(
                    {reply[i], *random.integers(12, size=random.integers(6)).tolist()}
                )
            segment.mask_sizes = np.array([len(m) for m in masks[:stored]], "<i4").tobytes()
            segment.mask_ids = np.array([i for mask in masks for i in mask], "<i4").tobytes()
        if number % 4:
            teacher = [-random.uniform(0.1, 5) if random.random() < 0.9 else None for _ in reply]
            segment.per_token = {"teacher_logp": np.array(teacher, "<f4").tobytes()}
        facts[id(segment)] = list(zip(masks, teacher, strict=True))
    return groups, facts


def plain_taught(path):
    """The gradient and the metrics of `taught_groups` under `TAUGHT`, token by token."""
    model, (groups, facts) = plain_model(path), taught_groups()
    terms, gaps, entropies, divergences = [], [], [], []
    for each in groups:
        rewards = [trajectory.reward for trajectory in each.trajectories]
        mean, deviation = statistics.mean(rewards), statistics.stdev(rewards)
        for trajectory in each.trajectories:
            for part in trajectory.segments:
                ids = np.frombuffer(part.token_ids, "<i4").tolist()
                logits = model(torch.tensor([ids]), use_cache=False).logits[0].double()
                sampled = np.frombuffer(part.logprobs, "<f4").tolist()
                for i, version in enumerate(np.frombuffer(part.versions, "<i4")):
                    if version == NOT_SAMPLED:
                        continue
                    mask, teacher = facts[id(part)][i]
                    mask = mask or list(range(12))
                    row = (logits[part.start + i - 1, mask] / TEMPERATURE).log_softmax(-1)
                    logp = row[mask.index(ids[part.start + i])]
                    advantage = (trajectory.reward - mean) / (deviation + 1e-6)
                    if teacher is not None:
                        divergences.append(logp.item() - teacher)
                        advantage -= 0.3 * divergences[-1]
                    terms.append(-math.exp(logp.item() - sampled[i]) * advantage * logp)
                    gaps.append(abs(logp.item() - sampled[i]))
                    entropies.append(-(row.exp() * row).sum().item())
    loss = torch.stack(terms).mean()
    loss.backward()
    return gradients(model), {
        "loss": loss.item(),
        "logprob_gap": np.mean(gaps),
        "entropy": np.mean(entropies),
        "teacher_kl": np.mean(divergences),
        "teacher_share": len(divergences) / len(terms),
    }
