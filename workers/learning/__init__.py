"""What the learner's loop is made of: its ranks, checkpoints, records and evaluations."""
