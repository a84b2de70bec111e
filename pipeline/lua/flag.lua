-- Raise one of the learner's flags. ARGV: incarnation, call, 'sleep' or 'finished'
local refusal = refuse_learner()
if refusal then return refusal end
redis.call('HSET', state, ARGV[3], 1)
announce()
return 1
