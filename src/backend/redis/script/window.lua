-- A window's limit state, as key_state.lua describes. window_entries.lua holds its entries.

local IS_LOG = true

local function blank(state)
  state.start, state.len, state.room, state.base, state.newest, state.total = 1, 0, 0, 0, 0, 0
  state.offset, state.pieces = false, {}
end

local function load(state, key, at, offset)
  local period, start, len, room, base, newest, total = read(LIMIT, key.value, at)
  state.period, state.start, state.len, state.room, state.base, state.newest, state.total = period, start, len, room, base, newest, total
  state.key, state.offset, state.stored, state.pages = key, offset, len, false
  state.pieces = { { first = 1, moved = 0, shift = 0 } }
  return period > 0 and start > 0 and start <= len and len <= room and newest < LATEST_TIME and room * ENTRY_SIZE
end

-- The first entry from `low` on whose time is after `after` or, given a `base`, whose total is
-- more than `after` above it. Also its time, and the total before it if that moved. It strides
-- out from `stride` before it halves: 1 suits an answer that is nearly always at the front.
local function seek(state, low, stride, after, base)
  local high, found, before = state.len + 1, state.newest, nil
  while low < high do
    local at = low + stride - 1
    if at >= high then at = floor((low + high) / 2) end
    local time, total = entry(state, at)
    if (base and (total - base) % WRAP or time) > after then
      high, found = at, time
    else
      low, before = at + 1, total
      if at > state.start then stride = stride * 2 end
    end
  end
  return low, found, before
end

local function look(state, limit, cost)
  local start, base, used, oldest, blocker = state.len + 1, state.total, 0, 0, 0
  if state.newest + limit.period > now then
    start, oldest, base = seek(state, state.start, 1, now - limit.period)
    base = base or state.base
    used = (state.total - base) % WRAP
  end
  local room = limit.count - used
  if room < cost and used > 0 then
    local _
    _, blocker = seek(state, start, 1, cost - room - 1, base)
  end
  state.used, state.oldest, state.blocker, state.seen_start, state.seen_base = used, oldest, blocker, start, base
  return room
end

local function snapshot(state)
  if state.used == 0 then return 0, 0, 0, 0 end
  return state.used, state.oldest, state.newest, state.blocker
end

local function push(state, limit, time, amount)
  local is_empty = state.start > state.len
  if not is_empty and time < state.newest then time = state.newest end
  if is_empty or not merges(state.newest, time, limit.period, limit.count, limit.slots) then
    return insert_entry(state, state.len + 1, time, state.total, amount)
  end
  local last = split(state, state.len)
  state.newest, state.total = time, (state.total + amount) % WRAP
  state.pieces[last] = { first = state.len, time = time, shift = state.total }
end

local function charge(state, limit, amount)
  state.start, state.base, state.used = state.seen_start, state.seen_base, state.used + amount
  push(state, limit, now, amount)
  if state.start == state.len then state.oldest = state.newest end
end

local function settle(state, limit, time, charged, actual)
  if time + limit.period <= now then return end
  state.start, state.base = state.seen_start, state.seen_base
  local change = math.min(actual - charged, math.max(MAX_USED - state.used, 0))
  if change == 0 then return end
  local at, following, before = seek(state, state.start, time <= state.oldest and 1 or state.len + 1, time - 1)
  if at > state.len and change > 0 then return push(state, limit, time, change) end
  before = before or state.base
  -- The charge is in the first entry that is not older than it, whatever counts have merged since.
  if change > 0 and not merges(time, following, limit.period, limit.count, limit.slots) then
    return insert_entry(state, at, time, before, change)
  end
  -- If it holds less than a refund, the rest is in later entries, or else in earlier ones.
  while change ~= 0 and state.start <= state.len do
    if at > state.len then
      at = state.len
      before = at > state.start and select(2, entry(state, at - 1)) or state.base
    end
    local _, total = entry(state, at)
    local held = (total - before) % WRAP
    if held + change > 0 then return displace(state, split(state, at), 0, change) end
    remove_entry(state, at, held)
    change = change + held
  end
end

local function room_at(state, limit)
  return state.blocker + limit.period
end

local function counts_since(_, limit)
  return now + 1 - limit.period - (limit.count > limit.slots and math.ceil(limit.period / limit.slots) or 0)
end

local function expires(state)
  return state.start <= state.len and state.newest + state.period or 0
end

-- The limit's own bytes, with `moved` taken off its indexes and `rebase` off its totals.
local function encode(state, room, moved, rebase)
  local base, total = (state.base - rebase) % WRAP, (state.total - rebase) % WRAP
  return pack(LIMIT, state.period, state.start - moved, state.len - moved, room, base, state.newest, total)
end

-- Picks the entries that are left as they are: the longest stored piece, at position `anchor`. The
-- others and `base` are renumbered to suit it, so one settlement rewrites the shorter side.
local function choose_anchor(state)
  local anchor = longest_piece(state)
  local piece = state.pieces[anchor]
  state.anchor, state.moved, state.rebase = anchor, piece and piece.moved or state.start - 1, piece and piece.shift or 0
end

-- Whether every limit is where it was read from, and its entries still fit its room.
local function fits_in_place(key, head)
  local offset = #head + key.held * LIMIT_SIZE
  for i = 1, key.held do
    local state = key.states[i]
    if state.offset ~= offset or state.start - state.moved < 1 or state.len - state.moved > state.room then return false end
    offset = offset + state.room * ENTRY_SIZE
  end
  return offset == key.length
end

local function save_in_place(key, head, ttl)
  for i = 1, key.held do
    local state = key.states[i]
    local anchor, count = state.anchor or #state.pieces + 1, #state.pieces
    -- Both sides are read before either is written.
    local front, back = pack_pieces(state, 1, anchor - 1, state.rebase), pack_pieces(state, anchor + 1, count, state.rebase)
    local origin = state.offset - state.moved * ENTRY_SIZE
    if front ~= '' then call('SETRANGE', key.name, format('%d', origin + (state.start - 1) * ENTRY_SIZE), front) end
    if back ~= '' then call('SETRANGE', key.name, format('%d', origin + state.len * ENTRY_SIZE - #back), back) end
    head = head .. encode(state, state.room, state.moved, state.rebase)
  end
  call('SETRANGE', key.name, '0', head)
  call('PEXPIRE', key.name, ttl)
end

local function save(key, head, ttl)
  local live, room = 0, 0
  for i = 1, key.held do
    local state = key.states[i]
    choose_anchor(state)
    live, room = live + state.len - state.start + 1, room + state.room
  end
  if #key.value < key.length and live * MAX_SLACK > room and fits_in_place(key, head) then
    return save_in_place(key, head, ttl)
  end
  -- A long log gets spare room in proportion, so that rewriting it is rare: behind its entries,
  -- and ahead of them too if that is where it ran out.
  local spare = PAGE and FRONT_SIZE + live * ENTRY_SIZE >= PAGE and floor(live / 2) or 0
  local entries = ''
  for i = 1, key.held do
    local state = key.states[i]
    local ahead = state.start - state.moved < 1 and floor(spare / 2) or 0
    local packed = pack_pieces(state, 1, #state.pieces, state.rebase)
    if spare > 0 then
      local empty = pack(ENTRY, 0, 0)
      packed = string.rep(empty, ahead) .. packed .. string.rep(empty, spare - ahead)
    end
    head, entries = head .. encode(state, #packed / ENTRY_SIZE, state.start - 1 - ahead, state.rebase), entries .. packed
  end
  call('SET', key.name, head .. entries, 'PX', ttl)
end
