-- Put a job on arq's queue unless it is there: one round trip, where `enqueue_job` takes three.
-- ARGV: arq's key for the job, job id, job, lifetime in ms
if redis.call('SET', ARGV[1], ARGV[3], 'NX', 'PX', ARGV[4]) then
  -- arq starts a job once its own clock passes the score. A count keeps the order, needs no clock.
  redis.call('ZADD', prefix .. 'scoring', redis.call('HINCRBY', state, 'jobs', 1), ARGV[2])
  -- Wakes one idle scorer. The list never holds more than one entry.
  redis.call('RPUSH', prefix .. 'submitted', 1)
  redis.call('LTRIM', prefix .. 'submitted', 0, 0)
end
