-- Lease tasks: first those whose worker fell silent, then new ones as far as admission allows.
-- ARGV: worker, most tasks, lease in ms, room for suspects, then the room that a task needs after
--       1, 2, ... lost attempts
-- It ends early at the row that takes its reply past a few megabytes, or after passing over many
-- withdrawn tasks, so it holds up nobody for long.
-- Returns the servers, {lease id, task, row, lost attempts, group to score again or ''} for each
-- task, and 1 if it ended so.
local worker, wanted, lease, room = ARGV[1], tonumber(ARGV[2]), ARGV[3], tonumber(ARGV[4])
local claimed = {}
local result = {redis.call('HVALS', prefix .. 'servers'), claimed, 0}
local bytes_left, skips_left = 4 * 2^20, TASKS_AT_ONCE

-- The oldest version on a ready server and the groups behind it, or nil if none is ready.
local version, trained
local ready = redis.call('HGETALL', prefix .. 'ready')
for i = 1, #ready, 2 do
  if tonumber(ready[i + 1]) < (trained or math.huge) then
    trained = tonumber(ready[i + 1])
    version = redis.call('HGET', prefix .. 'ready_versions', ready[i]) or 0
  end
end
if wanted == 0 or not trained or redis.call('EXISTS', prefix .. 'alive:scorer') == 0 then
  return result
end

local function take(entry, lost)
  local task, group = entry[2][2], entry[2][4] or ''
  local row = redis.call('HGET', prefix .. 'rows', row_of(task))
  -- A task that is claimed again keeps its turns, and so its age.
  redis.call('ZADD', sampled_since, 'NX', version, task)
  claimed[#claimed + 1] = {entry[1], task, row, lost, group}
  bytes_left = bytes_left - #(row or '') - #group
  if bytes_left <= 0 then wanted, result[3] = #claimed, 1 end
end

open_prompts()
local grace = redis.call('EXISTS', prefix .. 'grace') == 1
for _, held in ipairs(redis.call('XPENDING', prompts, 'workers', 'IDLE', lease, '-', '+', 1000)) do
  local lost = held[4]
  local needed = lost > 0 and tonumber(ARGV[math.min(4 + lost, #ARGV)]) or 0
  if #claimed < wanted and needed <= room and (lost == 0 or not grace) then
    room = room - needed
    take(redis.call('XCLAIM', prompts, 'workers', worker, lease, held[1])[1], lost)
  end
end

-- Returns how many tasks it has offered, 0 or 1, or nil if no source has any to give now.
-- Smooth weighted round-robin: each source earns its share of a task, and the richest pays one.
local function offer_from_backlog()
  local sources, total, richest = open_sources(), 0, nil
  for _, source in ipairs(sources) do total = total + source.weight end
  for _, source in ipairs(sources) do
    source.credit = source.credit + source.weight / total
    if not richest or source.credit > richest.credit then richest = source end
  end
  if not richest or is_held(richest.name) then return nil end
  richest.credit = richest.credit - 1
  for _, source in ipairs(sources) do
    redis.call('HSET', prefix .. 'sources', source.name, tostring(source.credit))
  end
  local backlog = prefix .. 'backlog:' .. richest.name
  local was_offered, left
  repeat
    was_offered = offer(redis.call('LPOP', backlog))
    left = redis.call('LLEN', backlog)
    if not was_offered then skips_left = skips_left - 1 end
  until was_offered or left == 0 or skips_left == 0
  if left == 0 then redis.call('HDEL', prefix .. 'sources', richest.name) end
  return was_offered and 1 or 0
end

-- Invariant 5. The learner publishes the window.
local free = count('window') - (count('admitted') - count('dropped') - trained)
local admitted = math.min(wanted - #claimed, free)
local offered = redis.call('XLEN', prompts) - redis.call('XPENDING', prompts, 'workers')[1]
while offered < admitted and skips_left > 0 do
  local more = offer_from_backlog()
  if not more then break end
  offered = offered + more
end
if skips_left == 0 then result[3] = 1 end
for _ = 1, math.min(admitted, offered) do
  if #claimed >= wanted then break end
  local read = redis.call(
    'XREADGROUP', 'GROUP', 'workers', worker, 'COUNT', 1, 'STREAMS', prompts, '>')
  take(read[1][2][1], 0)
  redis.call('HINCRBY', state, 'admitted', 1)
end
return result
