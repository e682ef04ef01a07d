-- Carries out the steps that the fast path declined, as `KeyState::apply` does. arguments.rs
-- writes the arguments, and reply.rs reads the reply.

local MAX_GENERATION = 2047
-- How many of the step's requests had room, its status, banned_until, generation, the amount, due
-- time and count of any debt, the batches in the current and the previous period, and the snapshot.
local RECORD = '<ddddddddddddd'
-- A status other than 0: the charge was reserved, only open reservations leave it no room, or
-- `hold_back` rejected it.
local RESERVED, BLOCKED_BY_RESERVATIONS, HELD_BACK = 1, 2, 3
local NO_DEBT = { amount = 0, due = 0, count = 0 }

-- A list of ordinary limits, with the `calendars`, `cost` and `ban` that go with them.
local function read_terms(packed)
  local cost, ban, max_delay, slots, at = read('<dddd', packed)
  local terms = { cost = cost, ban = ban, max_delay = max_delay, calendars = {} }
  while at < #packed do
    local period, count, burst
    period, count, burst, at = read('<ddd', packed, at)
    if period <= UNITS then
      local bounds = { read('<dddd', packed, at) }
      terms.calendars[#terms.calendars + 1], at = { unit = period, count = count, bounds = bounds }, bounds[5]
    else
      terms[#terms + 1] = { period = period, count = count, burst = burst, max_delay = max_delay, slots = slots }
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
  -- A leaky bucket honours one until its slot, however fast a later count has drained it.
  if LEAKY then last = math.max(last, now + terms.max_delay) end
  key.generation, key.reset_until = last > now and key.generation % MAX_GENERATION + 1 or 0, last
  key.held, key.debts, key.calendars, key.banned_until, key.changed = 0, {}, {}, 0, true
  key.open, key.abandoned = '', {}
  reset_batches(key)
  for _, count in pairs(key.previous) do count.guessed_since = 0 end
end

-- How many of `fit` requests a limit of this `size` has `room` for, and whether one ever could fit.
local function narrow(fit, can_ever_fit, cost, room, size)
  if cost > size or size == 0 then return 0, false end
  if room < fit * cost then fit = room < cost and 0 or floor(room / cost) end
  return fit, can_ever_fit
end

-- Whether every limit would have room without the uncommitted charges, after `charged` more.
local function fits_without(key, terms, charged, is_open_only)
  if key.open == '' and not key.abandoned[1] and not key.batches[1] then return false end
  for i = 1, #terms + #terms.calendars do
    local deficit, debt = terms.cost + charged - key.rooms[i], (terms[i] and key.chosen_debts[i] or NO_DEBT).amount
    if not covers(key, deficit - debt, key.starts[i], is_open_only) then return false end
    if debt > 0 and not covers(key, deficit, 0, is_open_only) then return false end
  end
  return true
end

-- How many of `times` requests every limit has room for, and whether one ever could fit. It leaves
-- each limit's room in `key.rooms`, and the time of the oldest charge that counts in `key.starts`.
local function look_all(key, terms, times, is_guess)
  local cost, fit, can_ever_fit = terms.cost, key.banned_until > now and 0 or times, true
  for i = 1, #terms do
    local limit = terms[i]
    local state, debt = state_of(key, limit.period), debt_of(key, limit)
    debt = debt and reschedule(debt, state, limit)
    local room = look(state, limit, debt and cost + select(2, divide(debt.amount, debt.count)) or cost) - (debt and debt.amount or 0)
    key.chosen[i], key.chosen_debts[i], key.rooms[i], key.starts[i] = state, debt, room, counts_since(state, limit)
    fit, can_ever_fit = narrow(fit, can_ever_fit, cost, debt and debt.due > now and -1 or room, limit.burst)
  end
  for i, limit in ipairs(terms.calendars) do
    local current, previous = resolve_periods(key, limit, is_guess)
    local room = limit.count - current.amount
    key.rooms[#terms + i], key.starts[#terms + i] = room, get_period_start(limit, current, previous)
    fit, can_ever_fit = narrow(fit, can_ever_fit, cost, room, limit.count)
  end
  return fit, can_ever_fit
end

-- Answers `times` equal requests, and adds a record for each limit to `reply`, calendars last.
-- Returns how many of them had room, which are charged if `op` is ACQUIRE.
local function decide(key, op, terms, step, times, ban, reply)
  local fit, can_ever_fit = look_all(key, terms, times, step.is_guess)
  local status, has_batches = 0, key.batches[1] ~= nil
  if op == ACQUIRE and (has_batches or step.action == RESERVE_BATCH) then
    local allowed = hold_back(key, terms, step, fit)
    if allowed < fit then fit, status = allowed, HELD_BACK end
    for _ = 1, step.action == RESERVE_BATCH and fit or 0 do reserve_batch(key, terms) end
  end
  local charged = op == ACQUIRE and fit * terms.cost or 0
  if status == HELD_BACK then
    -- The limits have room, so it starts no ban.
  elseif fit < times and can_ever_fit and key.banned_until <= now then
    if ban > 0 and not fits_without(key, terms, charged, false) then
      key.banned_until, key.changed = now + ban, true
    elseif fits_without(key, terms, charged, true) then
      status = BLOCKED_BY_RESERVATIONS
    end
  elseif op == ACQUIRE and fit > 0 and step.action == OPEN and insert_reservation(key, terms, step, now) then
    status = RESERVED
  end
  for i = 1, #terms do
    local limit, state = terms[i], key.chosen[i]
    if charged > 0 then
      key.changed = true
      charge(state, limit, charged)
      if fit < times then look(state, limit, terms.cost) end
    end
    local debt = key.chosen_debts[i] or NO_DEBT
    local prefetched = has_batches and sum_batches(key, key.starts[i], math.huge) or 0
    reply[#reply + 1] = pack(RECORD, fit, status, key.banned_until, key.generation, debt.amount, debt.due, debt.count, prefetched, 0, snapshot(state))
  end
  for _, limit in ipairs(terms.calendars) do
    if charged > 0 then adjust_calendar(key, limit, now, charged, step.is_guess) end
    local current, previous = resolve_periods(key, limit, step.is_guess)
    local start = get_period_start(limit, current, previous)
    local prefetched = sum_batches(key, start, math.huge)
    local previous_prefetched = has_batches and previous.amount > 0 and sum_batches(key, get_previous_start(limit, previous), start) or 0
    reply[#reply + 1] = pack(RECORD, fit, status, key.banned_until, key.generation, 0, 0, 0, prefetched, previous_prefetched, current.amount, current.ends, previous.amount, 0)
  end
  return fit
end

-- A step's payload is a settlement's stamp and amounts, its reservation, and whether its limits are
-- a guess. The reservation's `lifetime` is in seconds. For a batch, `id` is the time of its grant,
-- and `amount` the microseconds from then to its expiry or, in a commit, to its last use.
local NO_PAYLOAD = { action = 0, is_guess = false }
local function read_payload(steps, at)
  local time, generation, charged, actual, action, id, amount, lifetime, is_guess = read('<ddddddddd', steps, at)
  return {
    time = time, generation = generation, charged = charged, actual = actual,
    action = action, id = id, amount = amount, lifetime = lifetime, is_guess = is_guess == 1,
  }
end

-- Returns whether the settlement may start a ban, which it may not if the charge is gone.
local function apply_settlement(key, terms, step)
  local is_known = step.action == 0
  if step.action == COMMIT_BATCH then
    is_known = remove_batch(key, step.id, step.charged)
  elseif not is_known then
    is_known = update_reservation(key, terms, step)
  end
  local is_gone = not is_known or key.generation > 0 and step.generation ~= key.generation
  if is_gone and step.actual <= step.charged then return false end
  if step.actual ~= step.charged then settle_all(key, terms, step.time, step.charged, step.actual, step.is_guess) end
  if step.action == COMMIT_BATCH then redate_batch(key, terms, step.time, step.actual, step.id + step.amount) end
  return true
end

-- Carries out one key's steps, from `cursor.at` on. Returns whether any request was refused.
local function apply(key, cursor)
  local refused = false
  repeat
    local op, index, times, more = string.byte(cursor.steps, cursor.at, cursor.at + STEP_SIZE - 1)
    local terms, step = cursor.terms[index], NO_PAYLOAD
    local ban = terms.ban
    cursor.at, cursor.step = cursor.at + STEP_SIZE, cursor.step + 1
    if op >= HAS_PAYLOAD then
      op, step, cursor.at = op - HAS_PAYLOAD, read_payload(cursor.steps, cursor.at), cursor.at + PAYLOAD_SIZE
    end
    drop_expired_reset(key)
    collect_debts(key, terms, op == ACQUIRE or op == SETTLE)
    adopt(key, terms)

    if op == BLOCK then
      key.banned_until, key.changed, ban = math.max(key.banned_until, now + ban), true, 0
    elseif op == RESET then
      reset(key, terms)
    elseif op == SETTLE and not apply_settlement(key, terms, step) then
      ban = 0
    end
    if decide(key, op, terms, step, times, ban, cursor.reply) < times then refused = true end
  until more == 0
  return refused
end

local cursor = { steps = ARGV[1], at = 1, step = 1, terms = {}, reply = { packed_answers } }
for i = 2, #ARGV do cursor.terms[i - 1] = read_terms(ARGV[i]) end

local key, emptied = { states = {}, chosen = {}, chosen_debts = {}, rooms = {}, starts = {}, abandoned = {}, batches = {}, debts = {}, calendars = {}, previous = {} }, {}
for k = 1, #KEYS do
  if answers[2 * cursor.step] == DECLINED then
    open(key, KEYS[k], values[k] or '')
    local refused = apply(key, cursor)
    -- A key that has lost its TTL gets it back even if all its requests are refused.
    if key.changed or refused and key.length > 0 and call('PTTL', key.name) == -1 then
      if not store(key) then emptied[#emptied + 1] = key.name end
    end
  else
    cursor.at, cursor.step = cursor.at + STEP_SIZE, cursor.step + 1
  end
end

-- Last, because a full Redis lets a script write freely once it has deleted something.
if #emptied > 0 then call('DEL', unpack(emptied)) end
return table.concat(cursor.reply)
