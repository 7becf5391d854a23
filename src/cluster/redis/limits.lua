-- Shared limits, budgets and cooldowns, on Redis's own clock. Times are milliseconds and money is 1e-9 dollars.
-- KEYS: the day's spend, the processes, the cooldowns, the day's shares, and then one for each limit.
-- ARGV[1] is the request as JSON.
--
-- A limit's key is a hash that holds a sliding window: `used` in all, each slot's amount under its number, `head` for
-- the oldest slot, `last` for the latest start that is reserved, and `full_at` for the bucket that paces calls.
-- The spend is a hash with the total under "", each provider's under its name, and each process's part of that under
-- PROCESS "\n" PROVIDER.
local SLOT, MEMORY, DAY = 250, 60750, 86400000
local SPEND, PROCESSES, COOLDOWNS, SHARES, FIRST_LIMIT = KEYS[1], KEYS[2], KEYS[3], KEYS[4], 4
-- A process that has been silent this long may be cut off, and using its share.
local SILENT_AFTER = 1000
-- Stands for the processes whose spend Redis lost and that have not stated it again.
local FORGOTTEN = "forgotten"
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
  local window = { key = key, used = tonumber(fields[1]) or 0, last = tonumber(fields[3]) or 0 }
  window.head, window.full_at = tonumber(fields[2]) or slot_of(now - MEMORY) + 1, tonumber(fields[4]) or 0
  while window.head * SLOT + MEMORY <= now do
    if window.used > 0 then
      window.used = window.used - number(key, window.head)
      redis.call("HDEL", key, window.head)
      window.head, window.has_aged = window.head + 1, true
    else
      window.head = slot_of(now - MEMORY) + 1
    end
  end
  return window
end

local function save(window)
  local key = window.key
  redis.call("HSET", key, "used", window.used, "head", window.head, "last", window.last, "full_at", window.full_at)
  redis.call("PEXPIRE", key, math.ceil(math.max(window.last - now, 0) + MEMORY))
end

local function add(window, slot, amount)
  if slot >= window.head then
    amount = amount < 0 and math.max(amount, -number(window.key, slot)) or amount
    window.used = window.used + amount
    if amount ~= 0 and redis.call("HINCRBY", window.key, slot, amount) == 0 then
      redis.call("HDEL", window.key, slot)
    end
  end
end

-- More than the limit fits an empty window.
local function fits_at(window, want)
  local room, used, slot, at = want.limit - math.min(want.amount, want.limit), window.used, window.head, now
  while used > room and slot <= slot_of(math.max(now, window.last)) do
    used, at, slot = used - number(window.key, slot), slot * SLOT + MEMORY, slot + 1
  end
  return math.max(at, window.last, window.full_at - want.interval * (want.burst - 1))
end

-- Each process states its own total, so saying it again after a lost reply or a restart of Redis is harmless.
local function state_spend(process, provider, total)
  local own = process .. "\n" .. provider
  local change = total - number(SPEND, own)
  if change ~= 0 then
    for _, field in ipairs({ own, provider, "" }) do
      redis.call("HINCRBY", SPEND, field, change)
    end
    redis.call("PEXPIRE", SPEND, 2 * DAY)
  end
end

-- Answers with "reserved" or "limited" and a start, or with the budget that objects. Only "reserved" takes anything.
local function reserve()
  local money = request.money
  local more = money and math.max(money.committed - number(SPEND, request.process .. "\n" .. money.provider), 0)
  if money and money.own_limit and number(SPEND, money.provider) + more > money.own_limit then
    return { "provider", 0, 0 }
  elseif money and money.total_limit and number(SPEND, "") + more > money.total_limit then
    return { "total", 0, 0 }
  end
  local windows, start = {}, now
  for index, want in ipairs(request.wants) do
    windows[index] = open(KEYS[FIRST_LIMIT + index])
    start = math.max(start, fits_at(windows[index], want))
  end
  local is_reserved = start <= now + request.max_wait
  for index, want in ipairs(request.wants) do
    local window = windows[index]
    if is_reserved then
      add(window, slot_of(start), want.amount)
      window.last, window.full_at = start, math.max(window.full_at, start) + want.interval
    end
    if is_reserved or window.has_aged then
      save(window)
    end
  end
  if is_reserved and money and more > 0 then
    state_spend(request.process, money.provider, money.committed)
  end
  return { is_reserved and "reserved" or "limited", math.floor(start), math.ceil(start - now) }
end

local function correct_windows()
  local windows = {}
  for index, changes in ipairs(request.changes) do
    local window = open(KEYS[FIRST_LIMIT + index])
    for _, change in ipairs(changes) do
      add(window, slot_of(math.min(change[1], math.max(now, window.last))), change[2])
    end
    if #changes > 0 or window.has_aged then
      save(window)
    end
    windows[index] = redis.call("HGETALL", window.key)
  end
  return windows
end

-- Each process that comes back to a Redis which has lost its data brings the total that it last saw. What the processes
-- have not stated again of the highest such total is kept as forgotten spend.
local function restore_spend(spend)
  local highest_field, stated_field = "\nhighest\n" .. spend.provider, "\nstated\n" .. spend.provider
  local highest = math.max(number(SPEND, highest_field), spend.seen_by_all)
  local stated = number(SPEND, stated_field) + spend.seen_own
  redis.call("HSET", SPEND, highest_field, highest, stated_field, stated)
  state_spend(FORGOTTEN, spend.provider, math.max(highest - stated, 0))
end

local function exchange_cooldowns()
  for _, cooldown in ipairs(request.cooldowns) do
    redis.call("ZADD", COOLDOWNS, "GT", now + cooldown[2], cooldown[1])
    redis.call("PEXPIRE", COOLDOWNS, DAY)
  end
  redis.call("ZREMRANGEBYSCORE", COOLDOWNS, 0, now)
  local cooldowns = redis.call("ZRANGE", COOLDOWNS, 0, -1, "WITHSCORES")
  for index = 2, #cooldowns, 2 do
    cooldowns[index] = math.floor(cooldowns[index] - now)
  end
  return cooldowns
end

-- Counts the processes that are heard and the silent ones whose rate is held, and adds up each budget's held money.
local function read_shares()
  local heard, silent, held = 1, 0, {}
  local shares = redis.call("HGETALL", SHARES)
  for index = 1, #shares, 2 do
    local process, share = shares[index], cjson.decode(shares[index + 1])
    local is_other = process ~= request.process
    if is_other and now < share.at + SILENT_AFTER then
      heard = heard + 1
    elseif is_other then
      for budget, amount in pairs(share.money) do
        held[budget] = (held[budget] or 0) + amount
      end
      if now < share.at + share.rate_held_for then
        silent = silent + 1
      elseif next(share.money) == nil then
        redis.call("HDEL", SHARES, process)
      end
    end
  end
  return heard, silent, held
end

-- Takes what one process has to tell, and answers with all that it would need to carry on alone.
local function heartbeat()
  local is_forgotten = redis.call("HSETNX", SPEND, "\nknown\n" .. request.process, 1) == 1
  redis.call("PEXPIRE", SPEND, 2 * DAY)
  for _, spend in ipairs(request.spend) do
    if is_forgotten and spend.seen_by_all > 0 then
      restore_spend(spend)
    end
    state_spend(request.process, spend.provider, spend.committed)
  end
  local heard, silent, held = read_shares()
  local budgets, money = {}, {}
  for index, budget in ipairs(request.budgets) do
    local spent, held_back = number(SPEND, budget.name), held[budget.name] or 0
    -- One more part than there are processes, so that a crash never holds all that is left.
    local share = math.floor(math.max(budget.limit - spent - held_back, 0) / (heard + 1))
    budgets[index] = { spent, held_back, share }
    money[budget.name] = request.claims_money and share > 0 and share or nil
  end
  if request.leaves then
    redis.call("ZREM", PROCESSES, request.process)
    redis.call("HDEL", SHARES, request.process)
  else
    redis.call("ZADD", PROCESSES, now, request.process)
    redis.call("PEXPIRE", PROCESSES, MEMORY)
    local share = { at = math.floor(now), rate_held_for = request.rate_held_for, money = money }
    redis.call("HSET", SHARES, request.process, cjson.encode(share))
    redis.call("PEXPIRE", SHARES, 2 * DAY)
  end
  redis.call("ZREMRANGEBYSCORE", PROCESSES, 0, now - request.process_ttl)
  local processes = redis.call("ZCARD", PROCESSES)
  return { math.floor(now), processes, heard, silent, correct_windows(), budgets, exchange_cooldowns() }
end

return request.wants and reserve() or heartbeat()
