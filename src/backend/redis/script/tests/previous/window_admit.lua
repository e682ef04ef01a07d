-- The arithmetic of algorithm/window.rs, and its fast path.
--
-- Entries `start` to `len` are live. Only the front of a long log is in `value`: its other entries
-- are fetched as needed and its changes are written in place, so its length costs nothing.

-- A limit is period, start, len, room, base, newest, total. An entry is time, total.
local LIMIT, ENTRY, ENTRY_SIZE = '<I6I4I4I4I5I7I5', '<I7I5', 12
-- The size of a plain head and its limit.
local FRONT_SIZE = 46
-- Running totals wrap around here.
local WRAP = 1099511627776
local LIMIT_SIZE = 35
-- A long log is rewritten once it has this many times the room that it needs.
local MAX_SLACK = 8

-- Whether charges at these two times share an entry.
local function merges(earlier, later, period, count, slots)
  if earlier == later or count <= slots then return earlier == later end
  local rest = period % slots
  return later - earlier <= later % ((period - rest) / slots + (rest > 0 and 1 or 0))
end

local function admit(key, value, amount, period, count, _, _, slots)
  -- A plain head and its limit; the same with the entries that stay and a new one.
  local FRONT, PLAIN_VALUE = '<c11I6I4I4I4I5I7I5', '<c11I6I4I4I4I5I7I5c0I7I5'
  -- It steps over fewer expired entries than this, and leaves more to the search in `look`.
  local MAX_SCAN = 8
  local head, its_period, start, len, room, base, newest, total = PLAIN_HEAD, period, 1, 0, 0, 0, 0, 0
  local entries, at, is_long = value or '', 1, false
  if value then
    if #value < FRONT_SIZE then return end
    head, its_period, start, len, room, base, newest, total = read(FRONT, value)
    if head ~= PLAIN_HEAD or its_period ~= period or newest > now or start < 1 or start > len or len > room then return end
    at, is_long = FRONT_SIZE + (start - 1) * ENTRY_SIZE + 1, #value ~= FRONT_SIZE + room * ENTRY_SIZE
  end
  if is_long then
    if #value ~= PAGE or len == room or (len - start) * MAX_SLACK <= room then return end
    entries, at = call('GETRANGE', key, format('%d', at - 1), format('%d', at - 2 + MAX_SCAN * ENTRY_SIZE)), 1
  end
  local give_up, oldest = start + MAX_SCAN, now
  while start <= len do
    if start == give_up or at + ENTRY_SIZE - 1 > #entries then return end
    local time, sum = read(ENTRY, entries, at)
    if time + period > now then
      oldest = time
      break
    end
    start, at, base = start + 1, at + ENTRY_SIZE, sum
  end
  local used = (total - base) % WRAP + amount
  if used > count then return end
  if start > len or not merges(newest, now, period, count, slots) then len = len + 1 end
  if start == len then oldest = now end
  total = (total + amount) % WRAP
  if is_long then
    call('SETRANGE', key, format('%d', FRONT_SIZE + (len - 1) * ENTRY_SIZE), pack(ENTRY, now, total))
    call('SETRANGE', key, '0', pack(FRONT, PLAIN_HEAD, period, start, len, room, base, now, total))
    call('PEXPIRE', key, ttl_until(now + period))
  else
    len = len - start + 1
    if PAGE and FRONT_SIZE + len * ENTRY_SIZE >= PAGE then return end
    entries = len > 1 and sub(entries, at, at + (len - 1) * ENTRY_SIZE - 1) or ''
    call('SET', key, pack(PLAIN_VALUE, PLAIN_HEAD, period, 1, len, len, base, now, total, entries, now, total), 'PX', ttl_until(now + period))
  end
  return used, oldest
end
