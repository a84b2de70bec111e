-- Acknowledge a prompt and log its result. Of all attempts at one lease, only the first succeeds.
-- ARGV: lease id, task, entry, outcome ('usable', 'filtered' or 'failed'), reason for a failure,
-- and the hash and bytes of each image that its episodes brought
-- 'usable' is the worker's view. The learner may still requeue the group.
local id, task, outcome = ARGV[1], ARGV[2], ARGV[4]
local prompt = redis.call('XRANGE', prompts, id, id)[1]
if not prompt or prompt[2][2] ~= task or redis.call('XACK', prompts, 'workers', id) == 0 then
  return 0
end
redis.call('XDEL', prompts, id)
redis.call('ZREM', sampled_since, task)
redis.call('UNLINK', episodes_of(task))
local entry = redis.call('XADD', trajectories, '*', 'task', task, 'outcome', outcome, 'entry', ARGV[3])
-- Such an image stays until the last entry that shows it is trimmed.
for i = 6, #ARGV, 2 do
  if redis.call('HSETNX', prefix .. 'images', ARGV[i], ARGV[i + 1]) == 1
    or redis.call('ZSCORE', prefix .. 'episode_images', ARGV[i]) then
    redis.call('ZADD', prefix .. 'episode_images', string.match(entry, '%d+'), ARGV[i])
  end
end
if outcome ~= 'usable' then redis.call('HINCRBY', state, 'dropped', 1) end
if outcome == 'failed' then redis.call('HSET', prefix .. 'failed', task, ARGV[5]) end
return 1
