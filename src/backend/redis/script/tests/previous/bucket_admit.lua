-- The arithmetic of algorithm/bucket.rs, and its fast path. A debt is whole `tokens` and a `part` of
-- one, out of the period.

-- period, count, tokens, part, since
local LIMIT, LIMIT_SIZE = '<I6I4I6I6I7', 29

-- The debt now, and how much can be charged on top of it in requests of `cost`.
local function level(tokens, part, since, rate, cost, period, count, burst, max_delay)
  if since < now and since > 0 then
    local by, by_part = muldiv(now - since, rate, period)
    tokens, part = tokens - by, part - by_part
    if part < 0 then tokens, part = tokens - 1, part + period end
    if tokens < 0 then tokens, part = 0, 0 end
  end
  local room = burst - tokens - (part > 0 and 1 or 0)
  if LEAKY then
    local most, most_part = muldiv(max_delay, count, period)
    local slack = most - tokens - (part > most_part and 1 or 0)
    if slack < 0 then room = -1 elseif slack + cost < room then room = slack + cost end
  end
  return tokens, part, room
end

local function admit(key, value, amount, period, count, burst, max_delay)
  -- A plain head and one LIMIT.
  local PLAIN_VALUE, PLAIN_VALUE_SIZE = '<c11I6I4I6I6I7', 40
  local head, its_period, its_count, tokens, part, since = PLAIN_HEAD, period, count, 0, 0, 0
  if value then
    if #value ~= PLAIN_VALUE_SIZE then return end
    head, its_period, its_count, tokens, part, since = read(PLAIN_VALUE, value)
  end
  if head ~= PLAIN_HEAD or its_period ~= period or its_count ~= count or part >= period or since > now then return end
  local tokens, part, room = level(tokens, part, since, count, 1, period, count, burst, max_delay)
  if room < amount then return end
  tokens = tokens + amount
  local ttl = ttl_until(now + (tokens * period + part) / count + 1)
  call('SET', key, pack(PLAIN_VALUE, PLAIN_HEAD, period, count, tokens, part, now), 'PX', ttl)
  return tokens, part
end
