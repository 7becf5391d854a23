-- The durable queue. KEYS[1] is a stream of job ids with one consumer group, and each job is a hash beside it.
-- ARGV: the operation, the prefix of jobs' keys, how long results are kept, and the operation's own arguments.
-- Which router holds a job is written in its hash, so all can share one consumer's name and none is left behind.
local STREAM, GROUP, CONSUMER = KEYS[1], "routers", "router"
local prefix, keep_for, clock = ARGV[2], tonumber(ARGV[3]), redis.call("TIME")
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local function is_open(key)
  local state = redis.call("HGET", key, "state")
  return state == "queued" or state == "running"
end

local function forget(entry)
  redis.call("XACK", STREAM, GROUP, entry)
  redis.call("XDEL", STREAM, entry)
end

-- The only way to an end, so a result is written once.
local function close(key, state, ...)
  if is_open(key) then
    forget(redis.call("HGET", key, "entry"))
    redis.call("HDEL", key, "request", "entry", "holder")
    redis.call("HSET", key, "state", state, ...)
    redis.call("PEXPIRE", key, keep_for)
  end
end

local operations = {}

function operations.submit(id, owner, life, capacity, request)
  local key = prefix .. id
  if redis.call("EXISTS", key) == 0 then
    if redis.call("XLEN", STREAM) >= tonumber(capacity) then
      return 0
    end
    redis.pcall("XGROUP", "CREATE", STREAM, GROUP, 0, "MKSTREAM")
    local entry = redis.call("XADD", STREAM, "*", "id", id)
    redis.call("HSET", key, "state", "queued", "owner", owner, "expires", now + life, "entry", entry)
    redis.call("HSET", key, "request", request)
    redis.call("PEXPIRE", key, life + keep_for)
    redis.call("PEXPIRE", STREAM, math.max(redis.call("PTTL", STREAM), life + keep_for))
  end
  return 1
end

function operations.get(id, owner, cancels)
  local key = prefix .. id
  local job = redis.call("HMGET", key, "owner", "state", "expires")
  if job[1] ~= owner then
    return false
  elseif cancels == "1" then
    close(key, "cancelled")
  elseif job[2] == "queued" and tonumber(job[3]) <= now then
    close(key, "expired")
  end
  return redis.call("HMGET", key, "state", "status", "provider", "result")
end

-- First the jobs whose router has been silent for `lease`, then new ones.
function operations.take(router, count, lease)
  if redis.call("XLEN", STREAM) == 0 then
    return {}
  end
  local entries, taken = {}, {}
  local stale = redis.call("XPENDING", STREAM, GROUP, "IDLE", lease, "-", "+", count)
  for _, pending in ipairs(stale) do
    table.insert(entries, redis.call("XCLAIM", STREAM, GROUP, CONSUMER, 0, pending[1])[1] or nil)
  end
  if #entries < tonumber(count) then
    local new = redis.call("XREADGROUP", "GROUP", GROUP, CONSUMER, "COUNT", count - #entries, "STREAMS", STREAM, ">")
    for _, entry in ipairs(new and new[1][2] or {}) do
      table.insert(entries, entry)
    end
  end
  for _, entry in ipairs(entries) do
    local id = entry[2][2]
    local key = prefix .. id
    local job = redis.call("HMGET", key, "state", "expires", "may_have_acted", "request", "entry")
    if job[5] ~= entry[1] then
      forget(entry[1])
    elseif job[3] == "1" then
      close(key, "outcome_unknown")
    elseif tonumber(job[2]) <= now then
      close(key, "expired")
    else
      redis.call("HSET", key, "state", "running", "holder", router)
      table.insert(taken, { id, job[4], job[2] - now })
    end
  end
  return taken
end

-- Renews a router's hold on its jobs, and names those that are no longer its to run.
function operations.hold(router, ...)
  local lost = {}
  for _, id in ipairs({ ... }) do
    local job = redis.call("HMGET", prefix .. id, "holder", "entry")
    if job[1] == router then
      redis.call("XCLAIM", STREAM, GROUP, CONSUMER, 0, job[2], "JUSTID")
    else
      table.insert(lost, id)
    end
  end
  return lost
end

-- Set before a job with side effects is sent, and cleared when it is known not to have run.
function operations.mark(router, id, may_have_acted)
  if redis.call("HGET", prefix .. id, "holder") ~= router then
    return 0
  end
  redis.call("HSET", prefix .. id, "may_have_acted", may_have_acted)
  return 1
end

-- Returns a job that has not run to the end of the queue, so that it cannot block others.
function operations.release(router, id)
  local job = redis.call("HMGET", prefix .. id, "holder", "entry")
  if job[1] == router then
    local entry = redis.call("XADD", STREAM, "*", "id", id)
    redis.call("HSET", prefix .. id, "state", "queued", "holder", "", "entry", entry, "may_have_acted", 0)
    forget(job[2])
  end
end

function operations.finish(id, state, status, provider, result)
  close(prefix .. id, state, "status", status, "provider", provider, "result", result)
end

return operations[ARGV[1]](unpack(ARGV, 4))
