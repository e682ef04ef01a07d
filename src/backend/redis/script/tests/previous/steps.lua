-- Carries out the steps that the fast path declined, as `KeyState::apply` does. mod.rs writes the
-- arguments and reads the reply.

local MAX_GENERATION = 2047
-- How many of the step's requests had room, banned_until, generation, the amount of any debt and when
-- it is due, and the snapshot.
local RECORD = '<ddddddddd'

-- A list of ordinary limits, with the `calendars`, `cost`, `ban` and `lead` that go with them.
local function read_terms(packed)
  local cost, ban, max_delay, slots, lead, at = read('<ddddd', packed)
  local terms = { cost = cost, ban = ban, lead = lead, max_delay = max_delay, calendars = {} }
  while at < #packed do
    local period, count, burst
    period, count, burst, at = read('<ddd', packed, at)
    if period <= UNITS then
      local bounds = { read('<dddd', packed, at) }
      terms.calendars[#terms.calendars + 1], at = { unit = period, count = count, bounds = bounds }, bounds[5]
    else
      terms[#terms + 1] = { period = period, count = count, burst = burst, max_delay = max_delay, slots = slots, lead = lead }
    end
  end
  return terms
end

-- Forgets the usage and the ban, and starts a new generation if a refund could still come.
local function reset(key, terms)
  local last = math.min(reset_expires(key), now + FOREVER)
  -- A token bucket honours a refund even after the charge has drained.
  if TOKEN_BUCKET then
    for i = 1, #terms do last = math.max(last, now + terms[i].period) end
  end
  key.generation, key.reset_until = last > now and key.generation % MAX_GENERATION + 1 or 0, last
  key.held, key.debts, key.calendars, key.banned_until, key.changed = 0, {}, {}, 0, true
end

-- How many of `fit` requests a limit of this `size` has `room` for, and whether one ever could fit.
local function narrow(fit, can_ever_fit, cost, room, size)
  if cost > size or size == 0 then return 0, false end
  if room < fit * cost then fit = room < cost and 0 or floor(room / cost) end
  return fit, can_ever_fit
end

-- Answers `times` equal requests, and adds a record for each limit to `reply`, calendars last.
-- Returns how many of them had room, which are charged if `op` is ACQUIRE.
local function decide(key, op, terms, times, ban, reply)
  local cost, fit, can_ever_fit = terms.cost, key.banned_until > now and 0 or times, true
  local chosen = key.chosen
  for i = 1, #terms do
    local limit = terms[i]
    chosen[i] = state_of(key, limit.period)
    local debt, room = debt_of(key, limit), -1
    if debt then
      look(chosen[i], limit, cost + select(2, divide(debt.amount, limit)))
    else
      room = look(chosen[i], limit, cost)
    end
    fit, can_ever_fit = narrow(fit, can_ever_fit, cost, room, limit.burst)
  end
  local calendars = terms.calendars
  for i = 1, #calendars do
    local limit = calendars[i]
    local used, ends = counted(key, limit)
    local room = now + terms.lead < ends and limit.count - used or -1
    fit, can_ever_fit = narrow(fit, can_ever_fit, cost, room, limit.count)
  end
  if fit < times and can_ever_fit and ban > 0 and key.banned_until <= now then
    key.banned_until, key.changed = now + ban, true
  end
  for i = 1, #terms do
    local limit, state = terms[i], chosen[i]
    if op == ACQUIRE and fit > 0 and cost > 0 then
      key.changed = true
      charge(state, limit, fit * cost)
      if fit < times then look(state, limit, cost) end
    end
    local debt = debt_of(key, limit)
    local amount, due = debt and debt.amount or 0, debt and debt.due or 0
    reply[#reply + 1] = pack(RECORD, fit, key.banned_until, key.generation, amount, due, snapshot(state))
  end
  for i = 1, #calendars do
    if op == ACQUIRE and fit > 0 and cost > 0 then count(key, terms, calendars[i], fit * cost) end
    local used, ends = counted(key, calendars[i])
    reply[#reply + 1] = pack(RECORD, fit, key.banned_until, key.generation, 0, 0, used, ends, 0, 0)
  end
  return fit
end

-- Carries out one key's steps, from `batch.at` on. Returns whether any request was refused.
local function apply(key, batch)
  local refused = false
  repeat
    local op, index, times, more = string.byte(batch.steps, batch.at, batch.at + STEP_SIZE - 1)
    local terms = batch.terms[index]
    local ban, time, generation, charged, actual = terms.ban, 0, 0, 0, 0
    batch.at, batch.step = batch.at + STEP_SIZE, batch.step + 1
    if op == SETTLE then time, generation, charged, actual, batch.at = read('<dddd', batch.steps, batch.at) end
    drop_expired_reset(key)
    collect_debts(key, terms)
    adopt(key, terms)

    if op == BLOCK then
      key.banned_until, key.changed, ban = math.max(key.banned_until, now + ban), true, 0
    elseif actual < charged and key.generation > 0 and generation ~= key.generation then
      -- The charge was made before a reset.
      ban = 0
    else
      if op == RESET then reset(key, terms) end
      if actual ~= charged then settle_all(key, terms, time, charged, actual) end
    end
    if decide(key, op, terms, times, ban, batch.reply) < times then refused = true end
  until more == 0
  return refused
end

local batch = { steps = ARGV[1], at = 1, step = 1, terms = {}, reply = { packed_answers } }
for i = 2, #ARGV do batch.terms[i - 1] = read_terms(ARGV[i]) end

local key, emptied = { states = {}, chosen = {}, debts = {}, calendars = {} }, {}
for k = 1, #KEYS do
  if answers[2 * batch.step] == DECLINED then
    open(key, KEYS[k], values[k] or '')
    local refused = apply(key, batch)
    -- A key that has lost its TTL gets it back even if all its requests are refused.
    if key.changed or refused and key.length > 0 and call('PTTL', key.name) == -1 then
      if not store(key) then emptied[#emptied + 1] = key.name end
    end
  else
    batch.at, batch.step = batch.at + STEP_SIZE, batch.step + 1
  end
end

-- Last, because a full Redis lets a script write freely once it has deleted something.
if #emptied > 0 then call('DEL', unpack(emptied)) end
return table.concat(batch.reply)
