-- Store records of a task's episodes, if the worker still holds its lease. commit.lua clears them.
-- ARGV: worker, lease id, task, 1 to forget its lost attempts, then fields and values ('' deletes)
local worker, id, records = ARGV[1], ARGV[2], episodes_of(ARGV[3])
open_prompts()
if not redis.call('XPENDING', prompts, 'workers', id, id, 1, worker)[1] then return end
local stored, deleted = {}, {}
for i = 5, #ARGV, 2 do
  local list = ARGV[i + 1] == '' and deleted or stored
  list[#list + 1] = ARGV[i]
  if list == stored then list[#list + 1] = ARGV[i + 1] end
end
for command, list in pairs({HSET = stored, HDEL = deleted}) do
  for first = 1, #list, 1000 do
    redis.call(command, records, unpack(list, first, math.min(first + 999, #list)))
  end
end
if ARGV[4] == '1' then
  redis.call('XCLAIM', prompts, 'workers', worker, 0, id, 'RETRYCOUNT', 1, 'JUSTID')
end
