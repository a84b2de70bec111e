"""Rewards, and the pool of killable processes that runs them."""

from rollout.rewards.pool import RewardPool

__all__ = ["RewardPool"]
