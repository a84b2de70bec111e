-- Stands in front of every script. KEYS[1] is the run's `state` hash; docs/architecture.md lists
-- the other keys, which share its prefix. A client may send any script twice after losing its
-- connection, so each one is safe to repeat.

local state = KEYS[1]
local prefix = string.sub(state, 1, -#'state' - 1)
local prompts, trajectories = prefix .. 'prompts', prefix .. 'trajectories'
-- Each task that has been claimed and not yet logged, with the oldest version that may sample it.
local sampled_since = prefix .. 'sampled_since'
-- No script handles many more tasks than this, since Redis serves nobody else meanwhile.
local TASKS_AT_ONCE = 2000

local function count(field)
  return tonumber(redis.call('HGET', state, field)) or 0
end

local function open_prompts()
  if redis.call('EXISTS', prompts) == 0 then
    redis.call('XGROUP', 'CREATE', prompts, 'workers', '0', 'MKSTREAM')
  end
end

local function row_of(task)
  return string.match(task, '^(.*)%.')
end

-- The key of the records that a leased task's episodes have left so far.
local function episodes_of(task)
  return prefix .. 'episodes:' .. task
end

local function words(text)
  local found = {}
  for word in string.gmatch(text, '%S+') do found[#found + 1] = word end
  return found
end

-- Withdraws the task if its row is withdrawn, and says whether it did.
local function withdraws(task)
  if redis.call('HEXISTS', prefix .. 'withdrawn_rows', row_of(task)) == 0 then return false end
  redis.call('SADD', prefix .. 'withdrawn', task)
  return true
end

-- The one way by which a task reaches the workers. False if it was withdrawn instead.
-- `group` is an earlier log entry of the task, whose replies only need to be scored again.
local function offer(task, group)
  if withdraws(task) then return false end
  open_prompts()
  if group then
    redis.call('XADD', prompts, '*', 'task', task, 'group', group)
  else
    redis.call('XADD', prompts, '*', 'task', task)
  end
  return true
end

-- Whether the source's backlog is getting a new order, and must lose no task meanwhile.
local function is_held(source)
  return redis.call('EXISTS', prefix .. 'hold:' .. source) == 1
end

-- Wakes the workers and the syncer.
local function announce()
  redis.call('XADD', prefix .. 'events', 'MAXLEN', 1, '*', 'changed', 1)
end

-- The sources that have tasks to give, each with its weight: the user's, or else its size.
local function open_sources()
  local weighted, sources = redis.call('EXISTS', prefix .. 'mix') == 1, {}
  local credits = redis.call('HGETALL', prefix .. 'sources')
  for i = 1, #credits, 2 do
    local name = credits[i]
    local weight = redis.call('LLEN', prefix .. 'backlog:' .. name)
    if weighted then weight = tonumber(redis.call('HGET', prefix .. 'mix', name)) or 1 end
    if weight > 0 then
      sources[#sources + 1] = {name = name, weight = weight, credit = tonumber(credits[i + 1])}
    end
  end
  return sources
end
