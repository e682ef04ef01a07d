-- A counter's limit state, as key_state.lua describes. `state.seen_*` is the counts as of now.

local IS_LOG = false

local function blank(state)
  state.current, state.previous, state.time = 0, 0, 0
end

local function load(state, key, at)
  state.period, state.current, state.previous, state.time = read(LIMIT, key.value, at)
  return state.period > 0 and state.time < LATEST_TIME and 0
end

local function look(state, limit)
  local used
  state.seen_current, state.seen_previous, state.seen_time, used = roll(state.current, state.previous, state.time, limit.period)
  return limit.count - used
end

local function snapshot(state)
  return state.seen_current, state.seen_previous, state.seen_time, 0
end

local function charge(state, _, amount)
  state.seen_current = state.seen_current + amount
  state.current, state.previous, state.time = snapshot(state)
end

local function settle(state, limit, time, charged, actual)
  local passed = floor(state.seen_time / limit.period) - floor(time / limit.period)
  local window = passed == 0 and 'seen_current' or passed == 1 and SLIDING and 'seen_previous'
  if not window then return end
  state[window] = math.min(math.max(state[window] + actual - charged, 0), MAX_USED)
  state.current, state.previous, state.time = snapshot(state)
end

local function room_at(state, limit)
  return state.seen_time - state.seen_time % limit.period + limit.period
end

local function counts_since(state, limit)
  return room_at(state, limit) - (SLIDING and 2 or 1) * limit.period
end

local function expires(state)
  return state.current + state.previous > 0 and ends(state.current, state.time, state.period) or 0
end

local function save(key, head, ttl)
  for i = 1, key.held do
    local state = key.states[i]
    head = head .. pack(LIMIT, state.period, state.current, state.previous, state.time)
  end
  call('SET', key.name, head, 'PX', ttl)
end
