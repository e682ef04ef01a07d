-- A key's calendar limits, as algorithm/key_state/calendar.rs counts them.
--
-- A calendar limit is its `unit`, its `count`, and `bounds`: where three periods in a row begin and
-- end, around the caller's own time. Redis's clock picks among them.

local DAY = 86400000000
-- By unit.
local USUAL_LENGTH = { DAY, 7 * DAY, 30 * DAY, 365 * DAY }
local MAX_CALENDAR_COUNT = 2 ^ 47 - 1

-- The start and end of the period that `now` is in. If the caller's clock is more than a period out,
-- they are reckoned from its nearest bound.
local function window_of(limit)
  local bounds, length = limit.bounds, USUAL_LENGTH[limit.unit]
  for i = 1, 3 do
    if bounds[i] <= now and now < bounds[i + 1] then return bounds[i], bounds[i + 1] end
  end
  local start = now - (now - bounds[now < bounds[1] and 1 or 4]) % length
  return start, start + length
end

-- What is used, and when its period ends.
local function counted(key, limit)
  local stored = key.calendars[limit.unit]
  if stored and stored.ends - now <= 2 * USUAL_LENGTH[limit.unit] then return stored.amount, stored.ends end
  return stored and stored.amount or 0, (select(2, window_of(limit)))
end

local function add_to_count(key, limit, change)
  local used, ends = counted(key, limit)
  used = math.min(used + change, MAX_CALENDAR_COUNT)
  key.calendars[limit.unit], key.changed = used > 0 and { amount = used, ends = ends } or nil, true
end

-- A calendar month or year takes the place of a fixed window of one of these lengths: an imported
-- policy's, or what `month` and `year` mean without a calendar.
local PREDECESSORS = { {}, {}, { 30 * DAY, 2630016e6 }, { 365 * DAY, 31557600e6 } }

local function has_period(terms, period)
  for i = 1, #terms do
    if terms[i].period == period then return true end
  end
end

-- The state of such a window, if it is still running and no limit in `terms` is for it.
local function predecessor(key, terms, limit)
  for _, period in ipairs(PREDECESSORS[limit.unit]) do
    for i = 1, key.held do
      local state = key.states[i]
      local is_fixed = state.current and not SLIDING
      if is_fixed and state.period == period and expires(state) > now and not has_period(terms, period) then return state end
    end
  end
end

-- Records that the calendar's count holds all of the window's.
local function mark_adopted(key, limit, state)
  key.calendars[limit.unit + UNITS], key.changed = { amount = state.current, ends = expires(state) }, true
end

-- Takes over what instances that still count by the fixed window have added to it.
local function adopt(key, terms)
  for _, limit in ipairs(terms.calendars) do
    local state, adopted = predecessor(key, terms, limit), key.calendars[limit.unit + UNITS]
    local change = state and state.current - (adopted and adopted.amount or 0) or 0
    if change ~= 0 then
      if state.time >= window_of(limit) then add_to_count(key, limit, change) end
      mark_adopted(key, limit, state)
    end
  end
end

-- Changes the count, and that of the fixed window too, for those instances to see.
local function count(key, terms, limit, change)
  add_to_count(key, limit, change)
  local state = predecessor(key, terms, limit)
  if state then
    state.current = math.min(math.max(state.current + change, 0), MAX_USED)
    mark_adopted(key, limit, state)
  end
end

local function settle_calendars(key, terms, time, change)
  for _, limit in ipairs(terms.calendars) do
    -- A refund never lands in a later period. A leaky bucket's stamp includes its delay.
    if change > 0 or time - (#terms > 0 and terms.max_delay or 0) >= window_of(limit) then count(key, terms, limit, change) end
  end
end
