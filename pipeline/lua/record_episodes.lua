-- Store records of a task's episodes, if the worker still holds its lease. commit.lua clears them.
-- ARGV: worker, lease id, task, 1 to forget its lost attempts, then fields and values ('' deletes)
local worker, id, records = ARGV[1], ARGV[2], episodes_of(ARGV[3])
open_prompts()
if not redis.call('XPENDING', prompts, 'workers', id, id, 1, worker)[1] then return end
for i = 5, #ARGV, 2 do
  if ARGV[i + 1] == '' then
    redis.call('HDEL', records, ARGV[i])
  else
    redis.call('HSET', records, ARGV[i], ARGV[i + 1])
  end
end
if ARGV[4] == '1' then
  redis.call('XCLAIM', prompts, 'workers', worker, 0, id, 'RETRYCOUNT', 1, 'JUSTID')
end
