-- Take back untrained attempts, whether logged or still leased, and offer their tasks again, which
-- withdraws those of withdrawn rows. The log must start right after a checkpoint, with nothing to
-- replay.
-- ARGV: incarnation, call, what to redo:
--   'nothing'   only attempts at rows that have left the data are taken back
--   'scoring'   all are, and a group that has its tokens goes with its task, to be scored again
--   'sampling'  all are
-- Returns how many groups will be scored again, sampled again, and not trained at all.
local redo, rescored, resampled, withdrawn = ARGV[3], 0, 0, 0

local function is_taken_back(task)
  return redo ~= 'nothing' or redis.call('HGET', prefix .. 'withdrawn_rows', row_of(task)) == 'gone'
end

-- These are offered last, so that the groups which keep their tokens are at the head of the stream.
local attempted, unattempted = {}, {}

local function offer_again(task, group)
  if redo ~= 'scoring' or not group then
    attempted[#attempted + 1] = task
  elseif offer(task, group) then
    rescored = rescored + 1
  else
    withdrawn = withdrawn + 1
  end
end

open_prompts()
local under_way = 0
local offered = redis.call('XRANGE', prompts, '-', '+')

-- The log comes first, since its groups are the oldest.
local position = '0-0'
repeat
  local entries = redis.call('XRANGE', trajectories, '(' .. position, '+', 'COUNT', 16)
  for _, entry in ipairs(entries) do
    local task, outcome = entry[2][2], entry[2][4]
    position = entry[1]
    if task == '' then
      -- The data has not ended here if more has come.
      redis.call('XDEL', trajectories, position)
    elseif is_taken_back(task) then
      redis.call('XDEL', trajectories, position)
      local was_requeued = redis.call('SREM', prefix .. 'requeued', position) == 1
      if redis.call('SREM', prefix .. 'rejected', position) == 1 then outcome = 'failed' end
      if outcome == 'usable' and not was_requeued then redis.call('HINCRBY', state, 'dropped', 1) end
      -- A failed task that is no longer listed as such has had its next attempt queued.
      if outcome == 'failed' then was_requeued = redis.call('HDEL', prefix .. 'failed', task) == 0 end
      if not was_requeued then offer_again(task, outcome == 'usable' and entry[2][6] or nil) end
    end
  end
until #entries == 0

for _, entry in ipairs(offered) do
  local id, task, group = entry[1], entry[2][2], entry[2][4]
  if is_taken_back(task) then
    -- Its worker can then no longer commit it.
    redis.call('HINCRBY', state, 'dropped', redis.call('XACK', prompts, 'workers', id))
    redis.call('XDEL', prompts, id)
    redis.call('ZREM', sampled_since, task)
    -- Episodes are recorded before they are scored.
    if redo == 'sampling' or withdraws(task) then redis.call('UNLINK', episodes_of(task)) end
    if group then
      offer_again(task, group)
    elseif redis.call('EXISTS', episodes_of(task)) == 1 and offer(task) then
      under_way = under_way + 1
    else
      unattempted[#unattempted + 1] = task
    end
  end
end

-- Tokens that are kept go on ageing, so their task stays admitted, as a lease that was handed
-- back. With max_staleness, the learner waits for all such tasks: their versions are not known here.
for _ = 1, rescored + under_way do
  local entry = redis.call(
    'XREADGROUP', 'GROUP', 'workers', 'nobody', 'COUNT', 1, 'STREAMS', prompts, '>')[1][2][1]
  redis.call(
    'XCLAIM', prompts, 'workers', 'nobody', 0, entry[1], 'TIME', 1, 'RETRYCOUNT', 0, 'JUSTID')
  redis.call('ZADD', sampled_since, 0, entry[2][2])
  redis.call('HINCRBY', state, 'admitted', 1)
end
for _, task in ipairs(attempted) do
  if offer(task) then resampled = resampled + 1 else withdrawn = withdrawn + 1 end
end
for _, task in ipairs(unattempted) do offer(task) end
-- An audit that has read part of the log begins again.
redis.call('HINCRBY', state, 'log_resets', 1)
announce()
return {rescored, resampled, withdrawn}
