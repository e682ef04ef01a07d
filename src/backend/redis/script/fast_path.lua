-- Most steps are an admission on a key with one limit, no marks and no ban. They are made here,
-- and a call that holds nothing else returns before the later files are even defined.
--
-- The algorithm's first file provides:
--   admit(key, value, amount, period, count, burst, max_delay, slots)
-- It charges such a key, or a new one, and returns the first two numbers of its snapshot. Or it
-- changes nothing and returns nothing.

local DECLINED = -1

-- What this file leaves for steps.lua: each key's value (of a long log, its first page), and the
-- answers. Those are the time and then two numbers a step, the first of them DECLINED if the step
-- is still to be done. It starts with room for one step, which is all that many calls hold.
local values, answers, all_admitted = PAGE and {} or call('MGET', unpack(KEYS)), { now, DECLINED, 0 }, true
do
  local ONE_LIMIT_TERMS, ONE_LIMIT_TERMS_SIZE = '<ddddddd', 56
  local keys, steps = KEYS, ARGV[1]
  local byte, last = string.byte, #steps
  local at, k, n, is_first = 1, 1, 1, true
  local terms, cost, _, max_delay, slots, period, count, burst, is_single
  while at < last do
    local op, index, times, more = byte(steps, at, at + STEP_SIZE - 1)
    if PAGE and is_first then
      local front = call('GETRANGE', keys[k], '0', PAGE_END)
      values[k] = front ~= '' and front
    end
    local first, second
    if op == ACQUIRE and is_first and more == 0 then
      if index ~= terms then
        local packed = ARGV[index + 1]
        cost, _, max_delay, slots, period, count, burst = read(ONE_LIMIT_TERMS, packed)
        terms, is_single = index, #packed == ONE_LIMIT_TERMS_SIZE and cost > 0
      end
      if is_single and cost * times <= burst then
        first, second = admit(keys[k], values[k], cost * times, period, count, burst, max_delay, slots)
      end
    end
    if not first then first, second, all_admitted = DECLINED, 0, false end
    answers[n + 1], answers[n + 2] = first, second
    at = at + (op >= HAS_PAYLOAD and STEP_SIZE + PAYLOAD_SIZE or STEP_SIZE)
    k, n, is_first = k + 1 - more, n + 2, more == 0
  end
end

local packed_answers = pack(#answers == 3 and '<ddd' or '<' .. string.rep('d', #answers), unpack(answers))
if all_admitted then return packed_answers end
