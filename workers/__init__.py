"""The processes that join the pipeline, the rollout code and the learner."""
