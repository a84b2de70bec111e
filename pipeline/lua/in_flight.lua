-- The id of the log's last entry, and at the same instant each task that is in flight, followed by
-- the oldest version that may have sampled it.
local last = redis.call('XREVRANGE', trajectories, '+', '-', 'COUNT', 1)[1]
return {last and last[1] or '0-0', redis.call('ZRANGE', sampled_since, 0, -1, 'WITHSCORES')}
