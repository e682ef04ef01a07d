-- A key's calendar limits, as algorithm/calendar.rs counts them.
--
-- A calendar limit is its `unit`, its `count`, and `bounds`: where three periods in a row begin and
-- end, around the caller's own time. Redis's clock picks among them.

-- By unit.
local USUAL_LENGTH = { DAY, 7 * DAY, 30 * DAY, 365 * DAY }
local MIN_LENGTH_OF_TWO = { 2 * DAY - DAY / 12, 14 * DAY - DAY / 12, 59 * DAY - DAY / 12, 730 * DAY - DAY / 12 }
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

local NO_COUNT = { amount = 0, ends = 0, guessed_since = 0 }

-- The counts of the running period and of the one before. It changes no stored count.
local function resolve_periods(key, limit, is_guess)
  local current, previous = key.calendars[limit.unit] or NO_COUNT, key.previous[limit.unit] or NO_COUNT
  local amount, ends, guessed_since, max_length = current.amount, current.ends, current.guessed_since, MAX_LENGTH[limit.unit]
  if not is_guess and guessed_since + previous.guessed_since > 0 then
    local start = window_of(limit)
    if previous.guessed_since * 1000000 >= start then amount, previous = amount + previous.amount, NO_COUNT end
    if guessed_since * 1000000 >= start then
      ends = 0
    elseif guessed_since > 0 then
      previous = { amount = amount + (previous.ends >= start and previous.amount or 0), ends = start, guessed_since = 0 }
      amount, ends = 0, 0
    end
    if previous.guessed_since > 0 and previous.ends + max_length > now then
      previous = { amount = previous.amount, ends = start, guessed_since = 0 }
    end
  end
  if ends <= now or ends - now > 2 * max_length then
    ends, guessed_since = select(2, window_of(limit)), is_guess and floor(now / 1000000) or 0
  end
  if previous.ends + max_length <= now or previous.ends + MIN_LENGTH_OF_TWO[limit.unit] <= ends then previous = NO_COUNT end
  return { amount = amount, ends = ends, guessed_since = guessed_since }, previous
end

local function get_period_start(limit, current, previous)
  return math.max(previous.ends, current.ends - MAX_LENGTH[limit.unit])
end

-- Exact, unless the period followed another anniversary.
local function get_previous_start(limit, previous)
  for i = 1, 3 do
    if limit.bounds[i + 1] == previous.ends then return limit.bounds[i] end
  end
  return previous.ends - MAX_LENGTH[limit.unit]
end

-- Changes the charge made at `time`. An increase counts now, and a refund in the charge's own period.
local function adjust_calendar(key, limit, time, change, is_guess)
  local current, previous = resolve_periods(key, limit, is_guess)
  if change > 0 or time >= get_period_start(limit, current, previous) then
    current.amount = math.min(current.amount + change, MAX_CALENDAR_COUNT)
  elseif previous.amount > 0 and time >= get_previous_start(limit, previous) then
    previous.amount = previous.amount + change
  end
  key.calendars[limit.unit], key.previous[limit.unit] = current.amount > 0 and current or nil, previous.amount > 0 and previous or nil
  key.changed = true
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

-- Takes over what such a window has counted, once. A mark records how much that was.
local function adopt(key, terms)
  for _, limit in ipairs(terms.calendars) do
    local state, adopted = predecessor(key, terms, limit), key.calendars[limit.unit + UNITS]
    local change = state and state.current - (adopted and adopted.amount or 0) or 0
    if change ~= 0 then
      if state.time >= window_of(limit) then adjust_calendar(key, limit, now, change, false) end
      key.calendars[limit.unit + UNITS], key.changed = { amount = state.current, ends = expires(state) }, true
    end
  end
end
