-- Give an unusable group's task another attempt and free its place in the window, once per entry.
-- ARGV: incarnation, call, entry id, task
if redis.call('SADD', prefix .. 'requeued', ARGV[3]) == 1 then
  offer(ARGV[4])
  redis.call('HINCRBY', state, 'dropped', 1)
  announce()
end
