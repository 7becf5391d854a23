-- Shared limits, budgets and rests, on Redis's own clock. Times are milliseconds and money is 1e-9 dollars.
-- KEYS: the day's spend, the routers, the rests, and then one for each meter. ARGV[1] is the request as JSON.
--
-- A meter is a hash that holds a sliding window: `used` in all, each slot's amount under its number, `head` for the
-- oldest slot, `last` for the latest start that is booked, and `full_at` for the bucket that paces calls.
local SLOT, MEMORY, DAY = 250, 60750, 86400000
local SPEND, ROUTERS, RESTS, METERS = KEYS[1], KEYS[2], KEYS[3], 3
local request, clock = cjson.decode(ARGV[1]), redis.call("TIME")
local now = clock[1] * 1000 + clock[2] / 1000

local function number(key, field)
  return tonumber(redis.call("HGET", key, field)) or 0
end

local function slot_of(time)
  return math.floor(time / SLOT)
end

local function open(key)
  local fields = redis.call("HMGET", key, "used", "head", "last", "full_at")
  local meter = { key = key, used = tonumber(fields[1]) or 0, last = tonumber(fields[3]) or 0 }
  meter.head, meter.full_at = tonumber(fields[2]) or slot_of(now - MEMORY) + 1, tonumber(fields[4]) or 0
  while meter.head * SLOT + MEMORY <= now do
    if meter.used > 0 then
      meter.used = meter.used - number(key, meter.head)
      redis.call("HDEL", key, meter.head)
      meter.head, meter.has_aged = meter.head + 1, true
    else
      meter.head = slot_of(now - MEMORY) + 1
    end
  end
  return meter
end

local function save(meter)
  redis.call("HSET", meter.key, "used", meter.used, "head", meter.head, "last", meter.last, "full_at", meter.full_at)
  redis.call("PEXPIRE", meter.key, math.ceil(math.max(meter.last - now, 0) + MEMORY))
end

local function add(meter, slot, amount)
  if slot >= meter.head then
    amount = amount < 0 and math.max(amount, -number(meter.key, slot)) or amount
    meter.used = meter.used + amount
    if amount ~= 0 and redis.call("HINCRBY", meter.key, slot, amount) == 0 then
      redis.call("HDEL", meter.key, slot)
    end
  end
end

-- More than the limit fits an empty window.
local function fits_at(meter, want)
  local room, used, slot, at = want.limit - math.min(want.amount, want.limit), meter.used, meter.head, now
  while used > room and slot <= slot_of(math.max(now, meter.last)) do
    used, at, slot = used - number(meter.key, slot), slot * SLOT + MEMORY, slot + 1
  end
  return math.max(at, meter.last, meter.full_at - want.interval * (want.burst - 1))
end

-- Each router states its own total, so saying it again after a lost reply or a restart of Redis is harmless.
local function state_spend(provider, total)
  local own = request.router .. "\n" .. provider
  local change = total - number(SPEND, own)
  if change ~= 0 then
    for _, field in ipairs({ own, provider, "" }) do
      redis.call("HINCRBY", SPEND, field, change)
    end
    redis.call("PEXPIRE", SPEND, 2 * DAY)
  end
end

-- Answers with "booked" or "limited" and a start, or with the budget that objects. Only "booked" takes anything.
local function reserve()
  local money = request.money
  local more = money and math.max(money.position - number(SPEND, request.router .. "\n" .. money.provider), 0)
  if money and money.own_limit and number(SPEND, money.provider) + more > money.own_limit then
    return { "provider", 0, 0 }
  elseif money and money.total_limit and number(SPEND, "") + more > money.total_limit then
    return { "total", 0, 0 }
  end
  local meters, start = {}, now
  for index, want in ipairs(request.wants) do
    meters[index] = open(KEYS[METERS + index])
    start = math.max(start, fits_at(meters[index], want))
  end
  local is_booked = start <= now + request.patience
  for index, want in ipairs(request.wants) do
    local meter = meters[index]
    if is_booked then
      add(meter, slot_of(start), want.amount)
      meter.last, meter.full_at = start, math.max(meter.full_at, start) + want.interval
    end
    if is_booked or meter.has_aged then
      save(meter)
    end
  end
  if is_booked and money and more > 0 then
    state_spend(money.provider, money.position)
  end
  return { is_booked and "booked" or "limited", math.floor(start), math.ceil(start - now) }
end

-- Takes one router's news, and answers with all that it would need to carry on alone.
local function beat()
  redis.call("ZADD", ROUTERS, now, request.router)
  redis.call("ZREMRANGEBYSCORE", ROUTERS, 0, now - request.router_life)
  redis.call("PEXPIRE", ROUTERS, MEMORY)
  local windows, spent, rests = {}, {}, {}
  for index, changes in ipairs(request.changes) do
    local meter = open(KEYS[METERS + index])
    for _, change in ipairs(changes) do
      add(meter, slot_of(math.min(change[1], math.max(now, meter.last))), change[2])
    end
    if #changes > 0 or meter.has_aged then
      save(meter)
    end
    windows[index] = redis.call("HGETALL", meter.key)
  end
  for index, total in ipairs(request.spend) do
    state_spend(total[1], total[2])
    spent[index] = number(SPEND, total[1])
  end
  for _, rest in ipairs(request.rests) do
    redis.call("ZADD", RESTS, "GT", now + rest[2], rest[1])
    redis.call("PEXPIRE", RESTS, DAY)
  end
  redis.call("ZREMRANGEBYSCORE", RESTS, 0, now)
  local resting = redis.call("ZRANGE", RESTS, 0, -1, "WITHSCORES")
  for index = 1, #resting, 2 do
    table.insert(rests, resting[index])
    table.insert(rests, math.floor(resting[index + 1] - now))
  end
  return { math.floor(now), redis.call("ZCARD", ROUTERS), windows, spent, number(SPEND, ""), rests }
end

return request.wants and reserve() or beat()
