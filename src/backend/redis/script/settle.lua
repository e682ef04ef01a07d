-- Changes to a key's earlier charges, and the debts that they leave, as algorithm/debt.rs and
-- algorithm/key_state/settle.rs make them.

-- How many whole periods of `count` a debt of `amount` takes, and the rest.
local function divide(amount, count)
  local rest = (amount - 1) % count + 1
  return (amount - rest) / count, rest
end

local function debt_of(key, limit)
  local debt = key.debts[limit.period]
  if debt and not debt.count and limit.count > 0 then debt.count = limit.count end
  return debt and debt.count and debt
end

local function with_count(limit, count)
  return count == limit.count and limit or { period = limit.period, count = count, burst = count, slots = limit.slots }
end

local function time_of_room(state, limit, cost)
  return look(state, limit, cost) >= cost and now or room_at(state, limit)
end

-- If all of `debt` fits in one period of `limit`, it is due as soon as there is room for it.
local function reschedule(debt, state, limit)
  if limit.count < debt.count or debt.amount > limit.count then return debt end
  local due = math.min(debt.due, time_of_room(state, limit, debt.amount))
  return due == debt.due and limit.count == debt.count and debt or { amount = debt.amount, count = limit.count, due = due }
end

-- Charges the rest of each debt whose time has come. Unless `is_write`, the outcome does not depend
-- on the counts in `terms`.
local function collect_debts(key, terms, is_write)
  if not next(key.debts) then return end
  for _, limit in ipairs(terms) do
    local stored = debt_of(key, limit)
    if stored then
      local state = state_of(key, limit.period)
      local paid = divide(stored.amount, stored.count) - math.max(math.ceil((stored.due - now) / limit.period), 1)
      if paid > 0 then stored.amount, key.changed = stored.amount - paid * stored.count, true end
      local debt = reschedule(stored, state, with_count(limit, stored.count))
      if is_write and debt.due > now then debt = reschedule(debt, state, limit) end
      key.debts[limit.period], key.changed = debt.due > now and debt or nil, key.changed or debt ~= stored or debt.due <= now
      if debt.due <= now then
        local own_limit = with_count(limit, debt.count)
        look(state, own_limit, 0)
        settle(state, own_limit, debt.due, 0, (select(2, divide(debt.amount, debt.count))))
      end
    end
  end
end

-- Charges now as much of `extra` as there is room for, and owes the rest.
local function add_usage(key, state, limit, extra, is_guess)
  local debt, room = debt_of(key, limit), look(state, limit, 0)
  room = is_guess and room - limit.count + MAX_USED or debt and 0 or room
  local cost = math.max(math.min(extra, room), 0)
  if cost > 0 then charge(state, limit, cost) end
  if cost == extra then return end
  local count = math.max(debt and debt.count or 0, limit.count)
  local before, due = debt and divide(debt.amount, count) or 0, debt and debt.due or now
  local amount = math.min((debt and debt.amount or 0) + extra - cost, MAX_USED)
  if before == 0 then due = math.max(due, time_of_room(state, with_count(limit, count), math.min(amount, count))) end
  due = math.min(due + (divide(amount, count) - before) * limit.period, now + FOREVER)
  key.debts[limit.period] = { amount = amount, count = count, due = due }
end

-- Pays off a debt with as much of `refund` as it takes, and returns that.
local function pay(key, limit, refund)
  local debt = debt_of(key, limit)
  if not debt then return 0 end
  if refund >= debt.amount then
    key.debts[limit.period] = nil
    return debt.amount
  end
  local sooner = (divide(debt.amount, debt.count) - divide(debt.amount - refund, debt.count)) * limit.period
  debt.amount, debt.due = debt.amount - refund, math.max(debt.due - sooner, now)
  return refund
end

local function settle_all(key, terms, time, charged, actual, is_guess)
  key.changed = true
  for i = 1, #terms do
    local limit = terms[i]
    if limit.burst > 0 then
      local state = state_of(key, limit.period)
      if actual > charged and room_at then
        add_usage(key, state, limit, actual - charged, is_guess)
      else
        local unpaid = charged - pay(key, limit, charged - actual)
        look(state, limit, 0)
        if unpaid ~= actual then settle(state, limit, time, unpaid, actual) end
      end
    end
  end
  collect_debts(key, terms, true)
  for _, limit in ipairs(terms.calendars) do adjust_calendar(key, limit, time, actual - charged, is_guess) end
end
