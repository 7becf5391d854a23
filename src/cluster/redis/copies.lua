-- Copies of stored conversations, bounded in age and in total size.
-- KEYS: the entry; all entries by their last use; their sizes, with the sum under "total".
-- ARGV: the operation, the time to live in milliseconds, the most bytes, and for "put" the value.
local entry, by_use, sizes = KEYS[1], KEYS[2], KEYS[3]
local operation, ttl, max_size = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
local time = redis.call("TIME")
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function remove(key)
  redis.call("HINCRBY", sizes, "total", 0 - tonumber(redis.call("HGET", sizes, key) or 0))
  redis.call("HDEL", sizes, key)
  redis.call("ZREM", by_use, key)
  redis.call("DEL", key)
end

local function touch()
  redis.call("ZADD", by_use, now, entry)
  for _, key in ipairs({ entry, by_use, sizes }) do
    redis.call("PEXPIRE", key, ttl)
  end
end

if operation == "get" then
  local value = redis.call("GET", entry)
  if value then
    touch()
  end
  return value
end

if redis.call("HEXISTS", sizes, entry) == 1 then
  remove(entry)
end
if operation == "put" then
  -- Each entry counts for its keys too.
  local size = #ARGV[4] + 256
  redis.call("SET", entry, ARGV[4])
  redis.call("HSET", sizes, entry, size)
  redis.call("HINCRBY", sizes, "total", size)
  touch()
  while true do
    local oldest = redis.call("ZRANGE", by_use, 0, 0, "WITHSCORES")
    local is_full = tonumber(redis.call("HGET", sizes, "total")) > max_size
    if not oldest[1] or not (is_full or tonumber(oldest[2]) + ttl <= now) then
      break
    end
    remove(oldest[1])
  end
end
return false
