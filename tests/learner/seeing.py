"""Batches with images, and their gradient by the model's own processor and forward pass."""

import sys
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace
from transformers import AutoModelForImageTextToText

from rollstream.common.media import decoded, digest
from rollstream.common.vision import Processor, expanded
from rollstream.learner.batch import pack_share, prepare
from rollstream.learner.trainer import Trainer
from rollstream.schemas.messages import NOT_SAMPLED, Media
from tests.learner.reference import TEMPERATURE, VERSION, config_for, gradients, group, segment
from tests.support.vision import FAMILIES, IMAGE, START, VIDEO, as_file, picture

WIDE, OTHER_WIDE, TALL = (
    as_file(picture(colour, size))
    for colour, size in [("red", (96, 64)), ("blue", (96, 64)), ("green", (64, 128))]
)
# Each episode's turns: what it was told, with {} for an image, and what it replied.
GROUPS = [
    [[("user {} colour", [WIDE], reply)] for reply in ("red red blue", "green", "blue again")],
    # The same ids as above, with another image, and then with yet another in one group.
    [[("user {} colour", [each], "blue red")] for each in (OTHER_WIDE, WIDE, OTHER_WIDE)],
    [[("user colour again", [], reply)] for reply in ("red green", "blue")],
    [
        [("{} again {} colour", [TALL, WIDE], "red blue"), ("tool {} again", [each], "green red")]
        for each in (OTHER_WIDE, TALL)
    ],
]


def seeing_config(path, **learner):
    config = config_for(path, loss="ppo", clip_low=1.0, clip_high=1e9, **learner)
    return replace(config, model=replace(config.model, images=True))


def banned(path):
    return {"llava": [IMAGE], "gemma3": [START, IMAGE]}.get(path.name, [IMAGE, VIDEO])


def logged(path, groups=GROUPS):
    """As a server and a worker would have left them. An episode's reward is its number."""
    processor, marker = Processor(str(path)), FAMILIES[path.name][3]
    encode = processor._tokenizer.encode

    def episode(turns):
        ids, versions, media = [], [], []
        for told, images, reply in turns:
            short = encode(told.replace("{}", marker))
            expansions = processor.expansions(short, images)
            whole, offsets = expanded(short, expansions)
            for image, offset, each in zip(images, offsets, expansions, strict=True):
                media.append(Media(digest(image), len(ids) + offset, len(each.token_ids), image))
            ids += whole + encode(reply)
            versions += [NOT_SAMPLED] * len(whole) + [VERSION] * len(encode(reply))
        start = versions.index(VERSION)
        return [replace(segment(ids[:start], ids[start:], versions[start:]), media=media)]

    return [group(list(map(episode, each)), range(len(each))) for each in groups]


def branching(path, seed):
    """Two episodes, whose segments each add a turn to an earlier one. Only its image may differ."""
    random, images = np.random.default_rng(seed), [WIDE, OTHER_WIDE, TALL]
    histories = [[("user {} colour", [WIDE], "red blue")]]
    for _ in range(7):
        earlier = histories[random.integers(len(histories))]
        histories.append([*earlier, ("tool {} again", [images[random.integers(3)]], "green red")])
    segments = [each.segments[0] for each in logged(path, [histories])[0].trajectories]
    return [group([segments[::2], segments[1::2]], [0, 1])]


def plain_logprobs(model, path, part, temperature=TEMPERATURE):
    """Of a segment's sampled tokens. The processor is given its whole text, as a user would."""
    own = Processor(str(path))._own
    ids = np.frombuffer(part.token_ids, "<i4").tolist()
    short = list(ids)
    for each in reversed(part.media):
        short[each.offset : each.offset + each.length] = own.tokenizer.encode(own.image_token)
    images = [[decoded(each.data) for each in part.media]] if part.media else None
    inputs = own(text=[own.tokenizer.decode(short)], images=images, return_tensors="pt")
    assert inputs["input_ids"].tolist() == [ids]
    logits = model(**inputs, use_cache=False).logits[0].double()
    logits[:, banned(path) if temperature else []] = -torch.inf
    table = (logits / (temperature or 1)).log_softmax(-1)
    places = part.start + np.flatnonzero(np.frombuffer(part.versions, "<i4") != NOT_SAMPLED)
    return table[places - 1, np.array(ids)[places]]


def plain_gradient(path, groups):
    model, terms = AutoModelForImageTextToText.from_pretrained(path), []
    for each in groups:
        rewards = np.array([trajectory.reward for trajectory in each.trajectories])
        advantages = (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-6)
        for trajectory, advantage in zip(each.trajectories, advantages, strict=True):
            for part in trajectory.segments:
                terms.append(-(plain_logprobs(model, path, part) + 2.5).exp() * advantage)
    torch.cat(terms).mean().backward()
    return {
        name: torch.zeros_like(each) if each.grad is None else each.grad
        for name, each in model.named_parameters()
    }


def gradient_of(trainer, groups):
    world, settings = trainer.world, trainer._config.learner
    share = pack_share(
        prepare(groups, VERSION, settings, world.size, trainer.packs).plans[world.rank]
    )
    trainer.policy.zero_grad()
    trainer.forward_backward(share)
    return gradients(trainer.policy.model), share


if __name__ == "__main__":
    # One of two ranks. Of a group with an image and one without, each gets one.
    path, seen = Path(sys.argv[1]), {}
    for trains in (True, False):
        trainer = Trainer(seeing_config(path, train_tower=trains))
        groups = logged(path, [[[("{}", [TALL], r)] for r in ("red", "blue")], GROUPS[2]])
        gradient, share = gradient_of(trainer, groups)
        seen[trains] = gradient, sum(len(micro.media) for micro in share)
    torch.save((seen, groups), path / f"rank{trainer.world.rank}.pt")
