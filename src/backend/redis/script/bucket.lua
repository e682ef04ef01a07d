-- A bucket's limit state, as key_state.lua describes. `state.seen_*` is the debt as of now.

-- One debt less another, or none.
local function less(tokens, part, by, by_part, period)
  if part < by_part then tokens, part = tokens - 1, part + period end
  if tokens < by then return 0, 0 end
  return tokens - by, part - by_part
end

local IS_LOG = false

local function blank(state)
  state.count, state.tokens, state.part, state.since = 0, 0, 0, 0
end

local function load(state, key, at)
  local period, count, tokens, part, since = read(LIMIT, key.value, at)
  state.period, state.count, state.tokens, state.part, state.since = period, count, tokens, part, since
  return part < period and count > 0 and since < LATEST_TIME and 0
end

local function look(state, limit, cost)
  local rate = math.max(state.count, limit.count)
  local tokens, part, room = level(state.tokens, state.part, state.since, rate, cost, limit.period, limit.count, limit.burst, limit.max_delay)
  state.seen_tokens, state.seen_part, state.seen_since, state.rate = tokens, part, math.max(state.since, now), rate
  return room
end

local function snapshot(state)
  return state.seen_tokens, state.seen_part, state.seen_since, state.rate
end

local function charge(state, limit, amount)
  state.seen_tokens, state.rate = state.seen_tokens + amount, limit.count
  state.count, state.tokens, state.part, state.since = limit.count, state.seen_tokens, state.seen_part, state.seen_since
end

local function settle(state, limit, time, charged, actual)
  local period, tokens, part, since, rate = limit.period, snapshot(state)
  if actual > charged then
    tokens = tokens + actual - charged
    if tokens >= MAX_USED then tokens, part = MAX_USED, 0 end
  elseif not LEAKY then
    tokens, part = less(tokens, part, charged - actual, 0, period)
  else
    -- Only the last slot can be given back, and only the part of it that has not passed.
    local ahead, ahead_part = muldiv(math.max(time - since, 0), rate, period)
    local behind, behind_part = less(tokens, part, charged + ahead, ahead_part, period)
    if behind + behind_part > 0 then return end
    local passed, passed_part = muldiv(math.max(since - time, 0), rate, period)
    local back, back_part = less(charged, 0, passed, passed_part, period)
    if back >= charged - actual then back, back_part = charged - actual, 0 end
    tokens, part = less(tokens, part, back, back_part, period)
  end
  state.count, state.tokens, state.part, state.since = limit.count, tokens, part, since
end

local room_at = nil

local function counts_since()
  return 0
end

local function expires(state)
  if state.tokens + state.part == 0 then return 0 end
  local count = math.max(state.count, 1)
  local span, rest = muldiv(state.period, state.tokens, count)
  return state.since + span + math.ceil((rest + state.part) / count)
end

local function save(key, head, ttl)
  for i = 1, key.held do
    local state = key.states[i]
    head = head .. pack(LIMIT, state.period, state.count, state.tokens, state.part, state.since)
  end
  call('SET', key.name, head, 'PX', ttl)
end
