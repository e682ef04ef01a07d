-- The arithmetic of algorithm/counter.rs, and its fast path.

-- period, current, previous, time
local LIMIT, LIMIT_SIZE = '<I6I6I6I7', 25

-- The counts as they stand now, the time that they stand at, and how much is used.
local function roll(current, previous, time, period)
  local at = time > now and time or now
  local passed = (at - at % period - time + time % period) / period
  if passed > 0 then
    current, previous = 0, passed == 1 and SLIDING and current or 0
  end
  return current, previous, at, previous > 0 and current + muldiv(period - at % period, previous, period) or current
end

local function ends(current, time, period)
  return time - time % period + period * (SLIDING and current > 0 and 2 or 1)
end

local function admit(key, value, amount, period, count)
  -- A plain head and one LIMIT.
  local PLAIN_VALUE, PLAIN_VALUE_SIZE = '<c11I6I6I6I7', 36
  local head, its_period, current, previous, time = PLAIN_HEAD, period, 0, 0, 0
  if value then
    if #value ~= PLAIN_VALUE_SIZE then return end
    head, its_period, current, previous, time = read(PLAIN_VALUE, value)
  end
  if head ~= PLAIN_HEAD or its_period ~= period or time > now then return end
  local current, previous, _, used = roll(current, previous, time, period)
  if used + amount > count then return end
  current = current + amount
  call('SET', key, pack(PLAIN_VALUE, PLAIN_HEAD, period, current, previous, now), 'PX', ttl_until(ends(current, now, period)))
  return current, previous
end
