-- Reads and writes a key's marks: the records of its value other than the limits' own states.
-- docs/redis-format.md has the bytes. They become these fields of `key`:
--   open                     its open reservations, still packed: see reservations.lua
--   abandoned                the `amount`, `time`, `generation` and `expires` of each abandoned charge
--   batches                  the same, of each uncommitted batch of prefetched quota
--   debts                    by period: the `amount` of each debt, the time that it is `due`, and the
--                            `count` that each period pays, which release 0.2 did not store
--   calendars, previous      by unit: the `amount` of the running period or of the one before, when
--                            it `ends`, and `guessed_since` as in algorithm/calendar.rs
--   generation, reset_until  its reset marker, or 0 for none
--   unknown                  the packed marks of a later release, which are kept until they expire

-- first field, second field, expiry
local MARK, MARK_SIZE = '<I6I6I7', 19
-- The first field of the reset marker. Its second is the generation.
local RESET_MARK = 0
-- The first field of a calendar count is its unit. The unit plus this marks what the count has taken
-- over from a fixed window.
local UNITS = 4
-- The second field of a debt is this plus its amount. The first field of a typed mark is this plus
-- its data.
local HIGH_BIT = 2 ^ 47
-- The second field of a typed mark is its type plus data below TYPE_UNIT.
local TYPED, TYPE_UNIT = 2 ^ 46, 2 ^ 42
local OPEN_CHARGE, OPEN_ID, ABANDONED, TOTAL = TYPED, TYPED + TYPE_UNIT, TYPED + 2 * TYPE_UNIT, TYPED + 3 * TYPE_UNIT
local DEBT_COUNT, BATCH = TYPED + 4 * TYPE_UNIT, TYPED + 5 * TYPE_UNIT
local AMOUNT_RANGE, STORED_GENERATIONS = 2 ^ 32, 1024

local DAY = 86400000000
-- By unit: no period is longer, with any daylight saving.
local MAX_LENGTH = { DAY + DAY / 12, 7 * DAY + DAY / 12, 31 * DAY + DAY / 12, 366 * DAY + DAY / 12 }

local function pack_charge(type, amount, time, generation, expires)
  return pack(MARK, HIGH_BIT + time % HIGH_BIT, type + generation % STORED_GENERATIONS * AMOUNT_RANGE + amount, expires)
end

-- The amount, time and generation in a charge's mark. It holds only the low bits of the time.
local function unpack_charge(first, second)
  local amount = second % AMOUNT_RANGE
  return amount, LATEST_TIME - (LATEST_TIME - first) % HIGH_BIT, (second % TYPE_UNIT - amount) / AMOUNT_RANGE
end

local function clear_marks(key)
  key.open, key.unknown, key.generation, key.reset_until = '', '', 0, 0
  if key.abandoned[1] then key.abandoned = {} end
  if key.batches[1] then key.batches = {} end
  if next(key.debts) then key.debts = {} end
  if next(key.calendars) then key.calendars = {} end
  if next(key.previous) then key.previous = {} end
end

local function read_calendar_mark(key, unit, amount, ends, totals)
  local total = totals and totals[unit]
  local count = { amount = amount, ends = ends, guessed_since = total and total.ends == ends and total.guessed_since or 0 }
  if ends > now then
    key.calendars[unit] = count
  elseif unit <= UNITS and ends + MAX_LENGTH[unit] > now then
    key.previous[unit] = count
  end
end

-- Reads the marks from byte `from` to byte `to` of the key's value.
local function decode_marks(key, from, to)
  -- Padding and the open reservations come first, and are skipped without being parsed.
  local value, rest, totals, debt_counts = key.value, to + 1, nil, nil
  local nonzero = string.find(value, '[^%z]', from) or rest
  from = math.min(nonzero - (nonzero - from) % MARK_SIZE, rest)
  while rest > from do
    local first, second = read(MARK, value, rest - MARK_SIZE)
    if first >= HIGH_BIT and second - second % TYPE_UNIT == OPEN_ID then break end
    rest = rest - MARK_SIZE
  end
  if (rest - from) % (2 * MARK_SIZE) == 0 then key.open = sub(value, from, rest - 1) end

  for at = rest, to, MARK_SIZE do
    local first, second, expiry = read(MARK, value, at)
    local type = second - second % TYPE_UNIT
    if first == RESET_MARK then
      key.generation, key.reset_until = second, expiry
    elseif first <= 2 * UNITS then
      read_calendar_mark(key, first, second, expiry, totals)
    elseif expiry <= now or second < TYPED then
      -- It has expired, or its type is no longer in use.
    elseif second > HIGH_BIT then
      key.debts[first] = { amount = second - HIGH_BIT, due = expiry - 2 * first, count = debt_counts and debt_counts[first] }
    elseif type == DEBT_COUNT then
      debt_counts = debt_counts or {}
      debt_counts[first % HIGH_BIT] = second > DEBT_COUNT and second - DEBT_COUNT or nil
    elseif type == ABANDONED or type == BATCH then
      local charges, amount, time, generation = type == BATCH and key.batches or key.abandoned, unpack_charge(first, second)
      charges[#charges + 1] = { amount = amount, time = time, generation = generation, expires = expiry }
    elseif type == TOTAL then
      local unit = second % UNITS + 1
      local total = { amount = first % HIGH_BIT, ends = expiry - MAX_LENGTH[unit], guessed_since = floor(second % TYPE_UNIT / UNITS) }
      totals = totals or {}
      totals[unit] = total
      if total.ends <= now then key.previous[unit] = total end
    else
      key.unknown = key.unknown .. sub(value, at, at + MARK_SIZE - 1)
    end
  end
end

-- The packed marks, and the time until which the key must be kept for all but the reservations.
local function encode_marks(key)
  local marks, last = '', 0
  for _, charge in ipairs(key.abandoned) do
    marks = marks .. pack_charge(ABANDONED, charge.amount, charge.time, charge.generation, charge.expires)
  end
  for _, batch in ipairs(key.batches) do
    marks, last = marks .. pack_charge(BATCH, batch.amount, batch.time, batch.generation, batch.expires), math.max(last, batch.expires)
  end
  local function add(first, second, expiry)
    marks, last = marks .. pack(MARK, first, second, expiry), math.max(last, expiry)
  end
  local function add_total(unit, count)
    add(HIGH_BIT + count.amount, TOTAL + count.guessed_since * UNITS + unit - 1, count.ends + MAX_LENGTH[unit])
  end
  for unit, count in pairs(key.previous) do add_total(unit, count) end
  for unit, count in pairs(key.calendars) do
    if unit <= UNITS then add_total(unit, count) end
  end
  for at = 1, #key.unknown, MARK_SIZE do add(read(MARK, key.unknown, at)) end
  for period, debt in pairs(key.debts) do
    if debt.count then add(HIGH_BIT + period, DEBT_COUNT + debt.count, debt.due + 2 * period) end
    add(period, HIGH_BIT + debt.amount, debt.due + 2 * period)
  end
  for unit, count in pairs(key.calendars) do add(unit, count.amount, count.ends) end
  if key.generation > 0 then add(RESET_MARK, key.generation, key.reset_until) end
  if key.open == '' then return marks, last end
  local _, latest_deadline = read(MARK, key.open, #key.open - MARK_SIZE + 1)
  return key.open .. marks, math.max(last, latest_deadline % TYPE_UNIT * 1000)
end
