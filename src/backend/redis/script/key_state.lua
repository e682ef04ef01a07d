-- Reads and writes one key, as algorithm/key_state.rs holds it. docs/redis-format.md has the bytes.
--
-- `key` is one table, used for each key of the call in turn:
--   name, value, length      its name, the bytes read of it, and its full length
--   states, held             its limit states, of which the first `held` are in use
--   chosen, chosen_debts     the state and the debt for each limit of the step in hand
--   banned_until             the end of its ban, or 0
--   mark_count               how many marks it was stored with, padding included
--   keeps_padding            whether a reservation changed, so that more are likely to
--   changed                  whether it must be written
-- marks.lua lists its other fields.
--
-- The algorithm's second file keeps each limit's state in a table, and provides:
--   IS_LOG                        whether its entries have times of their own
--   blank(state)                  empties it
--   load(state, key, at, offset)  reads it from byte `at`; returns how many more bytes it owns from
--                                 `offset` on, or false if it is corrupt
--   look(state, limit, cost)      works out its usage now; returns how much can be charged
--   snapshot(state)               the four numbers that `look` or `charge` last found
--   charge(state, limit, amount)  adds to what `look` just found
--   settle(state, limit, time, charged, actual)
--   room_at(state, limit)         when the cost that `look` just found no room for can be charged;
--                                 nil for a bucket, which keeps no debt apart
--   counts_since(state, limit)    the time of the oldest charge that can still count
--   expires(state)                the time from which it is as good as new
--   save(key, head, ttl)          writes the head and every state

-- magic, limits, marks, banned_until
local HEAD, HEAD_SIZE, MAGIC, MAX_LIMITS = '<BBHI7', 11, 87, 255

local function next_state(key)
  local held = key.held + 1
  local state = key.states[held]
  if not state then
    state = {}
    key.states[held] = state
  end
  key.held = held
  return state
end

local function clear(key)
  key.held, key.banned_until, key.mark_count, key.keeps_padding = 0, 0, 0, false
  clear_marks(key)
end

-- Returns false if the value is not one of ours.
local function decode(key)
  local value, length = key.value, key.length
  if #value < HEAD_SIZE then return false end
  local magic, limits, marks, banned_until = read(HEAD, value)
  local marks_end = HEAD_SIZE + marks * MARK_SIZE
  local size = marks_end + limits * LIMIT_SIZE
  if magic ~= MAGIC or size > length then return false end
  if size > #value then key.value = call('GETRANGE', key.name, '0', size - 1) end
  for i = 0, limits - 1 do
    local more = load(next_state(key), key, marks_end + i * LIMIT_SIZE + 1, size)
    if not more then return false end
    size = size + more
  end
  if marks > 0 then decode_marks(key, HEAD_SIZE + 1, marks_end) end
  key.banned_until, key.mark_count = banned_until, marks
  return size == length
end

local function open(key, name, value)
  key.name, key.value, key.changed = name, value, false
  key.length = PAGE and #value == PAGE and call('STRLEN', name) or #value
  clear(key)
  if key.length > 0 and not decode(key) then clear(key) end
end

local function state_of(key, period)
  local states = key.states
  for i = 1, key.held do
    if states[i].period == period then return states[i] end
  end
  local state = next_state(key)
  state.period = period
  blank(state)
  return state
end

-- The later of `reset_until` and the expiry of all usage.
local function reset_expires(key)
  local last = key.reset_until
  for i = 1, key.held do last = math.max(last, expires(key.states[i])) end
  for period, debt in pairs(key.debts) do last = math.max(last, debt.due + 2 * period) end
  for _, count in pairs(key.calendars) do last = math.max(last, count.ends) end
  return last
end

local function drop_expired_reset(key)
  if key.generation > 0 and reset_expires(key) <= now then key.generation = 0 end
end

-- A long log is written in place only while its marks keep their size. So they are padded with
-- zeros to the `stored_count`, or to 32 more than their number once they outgrow that or fall far below it.
local function pad(marks, stored_count)
  local count = #marks / MARK_SIZE
  if count > stored_count or stored_count > count + 64 then stored_count = count + 32 end
  return string.rep('\0', (stored_count - count) * MARK_SIZE) .. marks
end

-- Writes what has not expired. Returns false if that is nothing, and the key should be deleted.
local function store(key)
  drop_expired_reset(key)
  local states, last, i = key.states, key.banned_until, 1
  while i <= key.held do
    local expiry = expires(states[i])
    if expiry > now and i <= MAX_LIMITS then
      if expiry > last then last = expiry end
      i = i + 1
    else
      states[i], states[key.held] = states[key.held], states[i]
      key.held = key.held - 1
    end
  end
  local marks, marks_expire = encode_marks(key)
  last = math.max(last, marks_expire)
  if last <= now then return false end
  if key.changed then
    if PAGE and key.keeps_padding and key.length >= PAGE then marks = pad(marks, key.mark_count) end
    save(key, pack(HEAD, MAGIC, key.held, #marks / MARK_SIZE, key.banned_until) .. marks, ttl_until(last))
  else
    call('PEXPIRE', key.name, ttl_until(last))
  end
  return true
end
