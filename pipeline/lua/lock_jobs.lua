-- Take scoring jobs under arq's own locks: one round trip for all, where arq takes five for each.
-- A lock whose reply was lost runs out, like that of a scorer that died.
-- ARGV: the prefix of arq's locks, their lifetime in ms, most jobs, job ids
-- Returns {job id, score} for each job that is still queued and that nobody else runs.
local taken = {}
for i = 4, #ARGV do
  if #taken >= tonumber(ARGV[3]) then break end
  local score = redis.call('ZSCORE', prefix .. 'scoring', ARGV[i])
  if score and redis.call('SET', ARGV[1] .. ARGV[i], 1, 'NX', 'PX', ARGV[2]) then
    taken[#taken + 1] = {ARGV[i], tonumber(score)}
  end
end
return taken
