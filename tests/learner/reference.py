"""Batches with every irregularity, and their gradient by plain transformers."""

import statistics

import numpy as np
import torch
from msgspec.structs import replace
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

from benchmarks.learner_step import distinct_prefixes
from rollstream.learner.batch import pack_share, prepare
from rollstream.learner.model.weights import gathered
from rollstream.schemas.config import Config, ModelConfig
from rollstream.schemas.config.learner import LearnerConfig
from rollstream.schemas.config.rollout import RolloutConfig
from rollstream.schemas.messages import NOT_SAMPLED, Group, Row, Segment, Trajectory

VERSION, TEMPERATURE = 5, 0.7


def config_for(path, dtype="float32", **learner):
    return Config(
        model=ModelConfig(path=str(path), dtype=dtype),
        rollout=RolloutConfig(temperature=TEMPERATURE),
        learner=LearnerConfig(**{"lr": 1e-3} | learner),
    )


def segment(prefix, reply, versions=VERSION, logprobs=-2.5):
    return Segment(
        token_ids=np.array([*prefix, *reply], "<i4").tobytes(),
        start=len(prefix),
        logprobs=np.broadcast_to(logprobs, len(reply)).astype("<f4").tobytes(),
        versions=np.broadcast_to(versions, len(reply)).astype("<i4").tobytes(),
    )


def group(episodes, rewards):
    """Each episode is a list of segments."""
    pairs = zip(episodes, rewards, strict=True)
    return Group("task", Row("prompt"), [Trajectory(e, "", 0, reward=r) for e, r in pairs])


def random_groups(seed=0, count=3):
    """Shared and rewritten prefixes, one-token replies, and unsampled and stale tokens."""
    random = np.random.default_rng(seed)

    def tokens(most):
        return random.integers(12, size=random.integers(1, most + 1))

    def after(prefix):
        reply = tokens(9)
        versions = random.choice([NOT_SAMPLED, NOT_SAMPLED, 0, 4, 5, 5], size=len(reply))
        logprobs = np.where(versions == NOT_SAMPLED, 0, -random.uniform(0.3, 4, len(reply)))
        return segment(prefix, reply, versions, logprobs)

    groups = []
    for _ in range(count):
        prompt = tokens(8)
        episodes = [[after(prompt)], [after(prompt), after(tokens(8))], [after(prompt)]]
        episodes.append([segment(prompt, tokens(1))])
        groups.append(group(episodes, random.random(4).tolist()))
    return groups


def random_trees(seed=0, segments=5):
    """Two groups under one system prompt. A segment goes on from any place in an earlier one.

    So some are equal, and some lie within others.
    """
    random = np.random.default_rng(seed)

    def tokens(least, most):
        return random.integers(12, size=random.integers(least, most + 1)).tolist()

    def branch(earlier):
        whole = earlier[random.integers(len(earlier))]
        context = whole[: random.integers(len(earlier[0]), len(whole) + 1)] + tokens(0, 2)
        reply = tokens(1, 4)
        earlier.append(context + reply)
        return segment(context, reply, logprobs=-random.uniform(0.3, 4, len(reply)))

    system, groups = tokens(20, 20), []
    for _ in range(2):
        earlier = [system + tokens(1, 3)]
        episodes = [[branch(earlier) for _ in range(segments)] for _ in range(2)]
        groups.append(group(episodes, random.random(2).tolist()))
    return groups


def tree_in_pieces(trainer, groups):
    """The share in which the trees just fit one micro-batch, with too many keys for one piece."""
    [micro] = share = share_of(trainer, groups, distinct_prefixes(groups))
    assert len(micro.token_ids) == distinct_prefixes(groups)
    assert len(micro.gather) > micro.update.most_keys
    return share


def assert_trees_train_as_sequences_alone(trainer, path, seed=0):
    groups, model = random_trees(seed, segments=7), plain_model(path)
    share, expected = tree_in_pieces(trainer, groups), {}
    with torch.no_grad():
        for part in (s for each in groups for made in each.trajectories for s in made.segments):
            ids = torch.tensor(np.frombuffer(part.token_ids, "<i4").tolist())
            table = model(ids[None], use_cache=False).logits[0].log_softmax(-1)
            logp = table[:-1].gather(1, ids[1:, None])[part.start - 1 :, 0].tolist()
            # Each token is known by the random logprob that it was sampled with.
            expected |= zip(np.frombuffer(part.logprobs, "<f4").tolist(), logp, strict=True)
        ours, _ = trainer.policy(share[0], 1.0)
    expected = [expected[each] for each in share[0].per_token["sampled_logp"].tolist()]
    torch.testing.assert_close(ours, torch.tensor(expected), atol=1e-4, rtol=0)
    plain_backward(model, groups)
    for budget in (distinct_prefixes(groups), 8192):
        assert distance(gradient_of(trainer, groups, budget), gradients(model)) < 1e-4


def plain_model(path):
    return AutoModelForCausalLM.from_pretrained(
        path, dtype=torch.float32, attn_implementation="eager"
    )


def plain_backward(model, groups, loss="dppo"):
    """Fills the model's gradients token by token, and returns the step's metrics."""
    terms, gaps, entropies, clips = [], [], [], []
    for each in groups:
        rewards = [trajectory.reward for trajectory in each.trajectories]
        mean, deviation = statistics.mean(rewards), statistics.stdev(rewards)
        for trajectory in each.trajectories:
            advantage = (trajectory.reward - mean) / (deviation + 1e-6)
            for part in trajectory.segments:
                ids = np.frombuffer(part.token_ids, "<i4").tolist()
                logits = model(torch.tensor([ids]), use_cache=False).logits[0]
                table = (logits.double() / TEMPERATURE).log_softmax(-1)
                sampled = np.frombuffer(part.logprobs, "<f4").tolist()
                for i, version in enumerate(np.frombuffer(part.versions, "<i4")):
                    if version == NOT_SAMPLED:
                        continue
                    row = table[part.start + i - 1]
                    logp = row[ids[part.start + i]]
                    ratio = (logp - sampled[i]).exp()
                    if loss == "dppo":
                        clips.append((logp.exp().item() - np.exp(sampled[i])) * np.sign(advantage))
                        terms.append(-ratio * advantage * float(clips[-1] <= 0.2))
                    else:
                        clips.append((ratio.item() - 1) * np.sign(advantage))
                        terms.append(-min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage))
                    gaps.append(abs(logp.item() - sampled[i]))
                    entropies.append(-(row.exp() * row).sum().item())
    total = torch.stack(terms).mean()
    total.backward()
    return {
        "loss": total.item(),
        "grad_norm": flat(gradients(model)).norm().item(),
        "logprob_gap": np.mean(gaps),
        "entropy": np.mean(entropies),
        "clipped_share": np.mean(np.array(clips) > 0.2),
    }


def plain_gradient(path, groups, loss="dppo"):
    model = plain_model(path)
    plain_backward(model, groups, loss)
    return gradients(model)


def whole(tensor):
    tensor = tensor.detach()
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).cpu().clone()


def gradients(model):
    return {name: whole(p.grad) for name, p in model.named_parameters() if p.requires_grad}


def parameters(model):
    return {name: whole(parameter) for name, parameter in model.named_parameters()}


def flat(tensors):
    return torch.cat([tensors[name].flatten().double() for name in sorted(tensors)])


def distance(ours, expected):
    """The worst tensor's error, as a share of its size."""
    assert ours.keys() == expected.keys()
    floor = flat(expected).norm() * 1e-2
    return max((ours[n] - t).norm() / max(t.norm(), floor) for n, t in expected.items()).item()


def share_of(trainer, groups, pack_tokens=8192):
    return share_under(trainer, groups, LearnerConfig(), pack_tokens)


def share_under(trainer, groups, settings, pack_tokens=8192):
    settings = replace(settings, pack_tokens=pack_tokens)
    batch = prepare(groups, VERSION, settings, trainer.world.shares, trainer.packs)
    return pack_share(batch.plans[trainer.world.share])


def gradient_of(trainer, groups, pack_tokens=8192):
    trainer.forward_backward(share_of(trainer, groups, pack_tokens))
    result = gradients(trainer.policy.model)
    trainer.policy.zero_grad()
    return result


def snapshot_of(trainer):
    """What the servers would be sent. It is a collective."""
    tensors = {name: whole(each) for name, each in gathered(trainer.policy, trainer.dtype)}
    assert [(name, t.dtype, tuple(t.shape)) for name, t in tensors.items()] == trainer.manifest
    return tensors
