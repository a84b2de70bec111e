"""Supervised training through the train controller. Usage: python sft.py CONFIG OUTPUT"""

import json
import random
import sys

import rollstream

config = rollstream.load_config(sys.argv[1])
with open(config.data.train[0]) as file:
    rows = [json.loads(line) for line in file]

with rollstream.TrainController(config) as trainer:
    for step in range(1, (config.run.steps or 20) + 1):
        # Rows with an answer, or with messages that end in an assistant turn.
        batch = random.choices(rows, k=config.learner.groups_per_step)
        metrics = trainer.forward_backward(batch) | trainer.optim_step()
        print(f"step {step}: loss {metrics['loss']:.3f}")
    trainer.save(sys.argv[2])
