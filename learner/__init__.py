"""From a batch to new weights: packing, losses, FSDP2, checkpoints, weight transports."""
