-- A key's uncommitted charges, as algorithm/reservations.rs keeps them.
--
-- `key.open` holds two marks for each open reservation, in the order of their last renewal: its
-- charge, and then its id and deadline. It stays packed, so that a step costs a search and a copy
-- however many there are.

local FOREVER = 2 ^ 51
local MAX_OPEN, MAX_ABANDONED, OPEN_SIZE = 1024, 16, 2 * MARK_SIZE
-- The actions of a step. 0 is none.
local OPEN, CLOSE, ABANDON, RESERVE_BATCH, COMMIT_BATCH = 1, 2, 3, 4, 5
-- A batch that is not committed within this time of its grant is treated as abandoned.
local BATCH_TIMEOUT = 3000000

-- The amount, time, generation, expiry and deadline of the reservation at byte `at`.
local function read_open(key, at)
  local first, second, expires, _, deadline = read('<I6I6I7I6I6', key.open, at)
  local amount, time, generation = unpack_charge(first, second)
  return amount, time, generation, expires, deadline % TYPE_UNIT * 1000
end

-- A reset by release 0.2 leaves the marks in place.
local function predates_reset(key, generation)
  return key.generation > 0 and generation ~= key.generation % STORED_GENERATIONS
end

-- The time from which a charge made at `time` counts against no limit.
local function get_charge_expiry(terms, time)
  local retention = 0
  for _, limit in ipairs(terms) do
    local period_count = math.max(math.ceil(limit.burst / math.max(limit.count, 1)), 2)
    retention = math.max(retention, math.min(limit.period * period_count, FOREVER))
  end
  for _, limit in ipairs(terms.calendars) do retention = math.max(retention, MAX_LENGTH[limit.unit]) end
  return time + retention
end

local function abandon(key, amount, time, generation, expires)
  local abandoned = key.abandoned
  if amount == 0 or expires <= now then return end
  abandoned[#abandoned + 1] = { amount = amount, time = time, generation = generation, expires = expires }
  if #abandoned > MAX_ABANDONED then
    local oldest, merged = table.remove(abandoned, 1), abandoned[1]
    if predates_reset(key, oldest.generation) then return end
    merged.amount = math.min(merged.amount + oldest.amount, AMOUNT_RANGE - 1)
    merged.time, merged.expires = math.max(merged.time, oldest.time), math.max(merged.expires, oldest.expires)
  end
end

-- Returns false if there is no room, and the charge was recorded as abandoned.
local function insert_reservation(key, terms, step, time)
  local expires, is_full = get_charge_expiry(terms, time), #key.open >= MAX_OPEN * OPEN_SIZE
  key.changed, key.keeps_padding = true, true
  if key.open ~= '' then
    local amount, oldest_time, generation, oldest_expires, deadline = read_open(key, 1)
    if deadline <= now and (is_full or oldest_expires <= now) then
      key.open = sub(key.open, OPEN_SIZE + 1)
      abandon(key, amount, oldest_time, generation, oldest_expires)
    elseif is_full then
      abandon(key, step.amount, time, key.generation % STORED_GENERATIONS, expires)
      return false
    end
  end
  local deadline = floor(now / 1000) + step.lifetime * 1000
  expires = math.max(expires, deadline * 1000)
  key.open = key.open .. pack_charge(OPEN_CHARGE, step.amount, time, key.generation, expires) .. pack(MARK, HIGH_BIT + step.id, OPEN_ID + deadline, expires)
  return true
end

-- Returns the time of its charge, or nil if it is not open.
local function remove_reservation(key, id)
  local pattern, at = pack('<I6', HIGH_BIT + id), 0
  repeat
    at = string.find(key.open, pattern, at + 1, true)
    if not at then return end
  until at % OPEN_SIZE == MARK_SIZE + 1
  local _, time, generation = read_open(key, at - MARK_SIZE)
  key.open, key.changed, key.keeps_padding = sub(key.open, 1, at - MARK_SIZE - 1) .. sub(key.open, at + MARK_SIZE), true, true
  if not predates_reset(key, generation) then return time end
end

-- Applies a settlement's action. Returns whether the reservation was open.
local function update_reservation(key, terms, step)
  local found = remove_reservation(key, step.id)
  local time = step.actual > step.charged and now or found
  if time and step.action == OPEN then
    insert_reservation(key, terms, step, time)
  elseif time and step.action == ABANDON then
    abandon(key, step.actual, time, key.generation % STORED_GENERATIONS, get_charge_expiry(terms, time))
  end
  return found ~= nil
end

-- Whether the uncommitted charges made at or after `since` add up to `deficit`. With `is_open_only`,
-- abandoned charges and reservations past their deadline are left out.
local function covers(key, deficit, since, is_open_only)
  for at = #key.open - OPEN_SIZE + 1, 1, -OPEN_SIZE do
    if deficit <= 0 then return true end
    local amount, time, generation, expires, deadline = read_open(key, at)
    if time >= since and (is_open_only and deadline or expires) > now and not predates_reset(key, generation) then
      deficit = deficit - amount
    end
  end
  for _, charge in ipairs(key.abandoned) do
    if not is_open_only and charge.time >= since and not predates_reset(key, charge.generation) then
      deficit = deficit - charge.amount
    end
  end
  for _, batch in ipairs(key.batches) do
    if batch.time >= since and (not is_open_only or batch.time + BATCH_TIMEOUT > now) and not predates_reset(key, batch.generation) then
      deficit = deficit - batch.amount
    end
  end
  return deficit <= 0
end
