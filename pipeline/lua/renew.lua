-- Renew a worker's leases, or hand them back with no lost attempt counted against them.
-- ARGV: worker, 'renew' or 'release', lease ids. Returns the ids that the worker no longer holds.
local worker, lost = ARGV[1], {}
open_prompts()
for i = 3, #ARGV do
  local id = ARGV[i]
  local held = redis.call('XPENDING', prompts, 'workers', id, id, 1, worker)[1]
  if not held then
    lost[#lost + 1] = id
  elseif ARGV[2] == 'renew' then
    redis.call('XCLAIM', prompts, 'workers', worker, 0, id, 'RETRYCOUNT', held[4], 'JUSTID')
  else
    redis.call(
      'XCLAIM', prompts, 'workers', 'nobody', 0, id, 'TIME', 1, 'RETRYCOUNT', held[4] - 1, 'JUSTID')
  end
end
if ARGV[2] == 'release' then announce() end
return lost
