-- Move an untrained group to the end of the log, behind the older ones that must be trained first.
-- ARGV: incarnation, call, entry id, the hashes of its images
local entry = redis.call('XRANGE', trajectories, ARGV[3], ARGV[3])[1]
if not entry then return end
local moved = redis.call('XADD', trajectories, '*', unpack(entry[2]))
redis.call('XDEL', trajectories, ARGV[3])
for i = 4, #ARGV do
  redis.call('ZADD', prefix .. 'episode_images', 'XX', string.match(moved, '%d+'), ARGV[i])
end
-- An audit that has read part of the log begins again.
redis.call('HINCRBY', state, 'log_resets', 1)
