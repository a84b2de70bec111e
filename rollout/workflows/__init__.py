"""Workflows, which play an episode of several turns, and what they are made of."""
