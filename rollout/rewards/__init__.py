"""Rewards, and the pool of killable processes that runs them."""

from rollout.rewards.pool import RewardPool, warn_of_idle_parts

__all__ = ["RewardPool", "warn_of_idle_parts"]
