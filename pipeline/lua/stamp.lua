-- Written before the checkpoint that holds it. ARGV: incarnation, call, stamp
local refusal = refuse_learner()
if refusal then return refusal end
redis.call('SADD', prefix .. 'stamps', ARGV[3])
return 1
