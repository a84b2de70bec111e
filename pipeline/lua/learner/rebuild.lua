-- Redis is behind the checkpoint: forget all work in flight. No task is claimed until the learner
-- publishes again. ARGV: incarnation, call, groups trained
for _, task in ipairs(redis.call('ZRANGE', sampled_since, 0, -1)) do
  redis.call('UNLINK', episodes_of(task))
end
for _, name in ipairs({'prompts', 'trajectories', 'weights', 'requeued', 'stamps', 'servers',
                       'ready', 'failed', 'finished', 'rejected', 'withdrawn',
                       'ready_versions', 'sampled_since'}) do
  redis.call('UNLINK', prefix .. name)
end
redis.call('HSET', state, 'admitted', ARGV[3], 'dropped', 0)
redis.call('HDEL', state, 'published', 'version', 'sleep')
redis.call('HINCRBY', state, 'log_resets', 1)
announce()
