-- Record a server's state, or forget the server.
-- ARGV: url, record ('' to forget), and for a ready server its incarnation, version, groups trained
-- Returns 0 for weights that this Redis never saw published: their count would break admission.
local url = ARGV[1]
if #ARGV > 2 then
  if tonumber(ARGV[3]) ~= count('published') or tonumber(ARGV[4]) > count('version') then
    return 0
  end
  redis.call('HSET', prefix .. 'state', 'has_served', 1)
  redis.call('HSET', prefix .. 'ready', url, ARGV[5])
  redis.call('HSET', prefix .. 'ready_versions', url, ARGV[4])
  -- It may lag behind the servers that were ready when a task was claimed.
  for _, task in ipairs(redis.call('ZRANGEBYSCORE', sampled_since, '(' .. ARGV[4], '+inf')) do
    redis.call('ZADD', sampled_since, ARGV[4], task)
  end
else
  redis.call('HDEL', prefix .. 'ready', url)
  redis.call('HDEL', prefix .. 'ready_versions', url)
end
if ARGV[2] == '' then
  redis.call('HDEL', prefix .. 'servers', url)
else
  redis.call('HSET', prefix .. 'servers', url, ARGV[2])
end
announce()
return 1
