-- Record a process. With no arguments, forget the silent ones and return all that are left.
-- ARGV: process id, role, record, lifetime in ms (0 to leave)
local processes, deadlines = prefix .. 'processes', prefix .. 'deadlines'
local time = redis.call('TIME')
local now = tonumber(time[1]) * 1000 + math.floor(tonumber(time[2]) / 1000)
if #ARGV > 0 then
  local lifetime = tonumber(ARGV[4])
  redis.call('ZADD', deadlines, string.format('%d', now + lifetime), ARGV[1])
  local changed = redis.call('HSET', processes, ARGV[1], ARGV[3]) == 1
  if lifetime > 0 then
    local alive = prefix .. 'alive:' .. ARGV[2]
    local left = redis.call('PTTL', alive)
    changed = changed or left < 0
    -- A long silence may have been Redis's own. Workers then get time to renew their leases.
    if ARGV[2] == 'scorer' and left < lifetime / 2 then
      redis.call('SET', prefix .. 'grace', 1, 'PX', string.format('%d', math.ceil(lifetime / 2)))
    end
    redis.call('SET', alive, 1, 'PX', ARGV[4])
  end
  if changed then announce() end
  return 1
end
for _, id in ipairs(redis.call('ZRANGEBYSCORE', deadlines, 0, string.format('%d', now))) do
  redis.call('ZREM', deadlines, id)
  redis.call('HDEL', processes, id)
end
return redis.call('HVALS', processes)
