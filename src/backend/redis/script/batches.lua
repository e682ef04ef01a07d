-- Prefetched batches, as algorithm/key_state/batches.rs keeps them.

local MAX_BATCHES, MIN_BATCHES_PER_PERIOD, MAX_BATCH_LIFETIME = 512, 128, 1000000

-- The sum of the batches that were granted from `from` until before `to`.
local function sum_batches(key, from, to)
  local sum = 0
  for _, batch in ipairs(key.batches) do
    if batch.time >= from and batch.time < to and not predates_reset(key, batch.generation) then sum = sum + batch.amount end
  end
  return sum
end

-- How many of the `fit` requests that the limits' states have room for may be charged.
local function hold_back(key, terms, step, fit)
  if step.action == RESERVE_BATCH then
    fit = math.min(fit, MAX_BATCHES - #key.batches)
    for _, limit in ipairs(terms.calendars) do
      if resolve_periods(key, limit, false).ends <= now + step.amount then return 0 end
    end
  end
  for i = 1, IS_LOG and key.batches[1] and terms.cost > 0 and #terms or 0 do
    local expired_until = now + 1 - terms[i].period
    local lifetime = math.min(floor(terms[i].period / MIN_BATCHES_PER_PERIOD), MAX_BATCH_LIFETIME)
    fit = math.min(fit, floor((key.rooms[i] - sum_batches(key, expired_until - lifetime, expired_until)) / terms.cost))
  end
  return math.max(fit, 0)
end

local function reserve_batch(key, terms)
  local expires = 2 * get_charge_expiry(terms, now) - now
  key.batches[#key.batches + 1] = { amount = terms.cost, time = now, generation = key.generation % STORED_GENERATIONS, expires = expires }
  key.keeps_padding = true
end

-- Returns whether the batch was listed.
local function remove_batch(key, granted_at, amount)
  for i, batch in ipairs(key.batches) do
    if batch.time == granted_at and batch.amount == amount then
      table.remove(key.batches, i)
      key.changed, key.keeps_padding = true, true
      return true
    end
  end
  return false
end

-- Moves `spent` from the charge made at `time` to the time `last_use`, in each sliding window.
local function redate_batch(key, terms, time, spent, last_use)
  last_use = math.min(last_use, now)
  if not IS_LOG or last_use <= time or spent == 0 then return end
  for _, limit in ipairs(terms) do
    local state = state_of(key, limit.period)
    local used = limit.count - look(state, limit, 0)
    local amount = time + limit.period > now and math.min(spent, used) or spent
    settle(state, limit, time, amount, 0)
    look(state, limit, 0)
    settle(state, limit, last_use, 0, amount)
  end
end

-- A reset keeps the totals of the calendar periods that have ended, and so their batches.
local function reset_batches(key)
  local kept, kept_until = {}, 0
  for _, count in pairs(key.previous) do kept_until = math.max(kept_until, count.ends) end
  for _, batch in ipairs(key.batches) do
    if batch.time < kept_until then
      kept[#kept + 1], batch.generation = batch, key.generation % STORED_GENERATIONS
    end
  end
  key.batches = kept
end
