"""An RL loop of your own, from both controllers. Usage: python custom_loop.py CONFIG"""

import json
import random
import sys
from statistics import fmean

import rollstream

config = rollstream.load_config(sys.argv[1])
size = config.learner.groups_per_step
with open(config.data.train[0]) as file:
    rows = [json.loads(line) for line in file]

with (
    rollstream.RolloutController(config) as rollouts,
    rollstream.TrainController(rollouts) as trainer,
):
    rollouts.submit(random.choices(rows, k=size))
    for step in range(1, (config.run.steps or 20) + 1):
        # The next batch is sampled while this one trains.
        rollouts.submit(random.choices(rows, k=size))
        batch = rollouts.wait(size)
        trainer.forward_backward(batch)
        trainer.optim_step()
        trainer.publish()
        reward = fmean(reward for rollout in batch for reward in rollout.rewards)
        print(f"step {step}: reward {reward:.3f}")
