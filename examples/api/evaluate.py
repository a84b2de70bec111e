"""Evaluation alone, through the rollout controller. Usage: python evaluate.py CONFIG"""

import json
import sys
from statistics import fmean

import rollstream

config = rollstream.load_config(sys.argv[1])
with open(config.data.eval[0]) as file:
    rows = [json.loads(line) for line in file]

with rollstream.RolloutController(config) as rollouts:
    count, finished = rollouts.submit(rows), []
    while len(finished) < count:
        # At the timeout it returns what has finished, and the rest go on.
        finished += rollouts.wait(count - len(finished), timeout=5)
        print(f"{len(finished)} of {count} prompts", file=sys.stderr)

rewards = [reward for rollout in finished for reward in rollout.rewards]
print(f"mean reward {fmean(rewards):.3f} over {len(rewards)} replies")
