-- Constants and helpers for every algorithm. mod.rs lists the files of a script in order.
-- Nothing that one file defines is assigned by another. Times are in microseconds.
--
-- Every call runs the files up to fast_path.lua from the top, and allocates for each function there
-- and each outer local that one uses. So those files have few of either.

local pack, read, floor = struct.pack, struct.unpack, math.floor
local sub, format = string.sub, string.format

-- Usage stops growing at 2^39, so that every sum is exact.
local MAX_USED = 549755813888
-- The head of a value with one limit, no marks and no ban.
local PLAIN_HEAD = '\87\1\0\0\0\0\0\0\0\0\0'

-- ARGV[1] is the call's steps. A step is four bytes: the operation, the number of its terms, how
-- many equal requests it stands for, and 1 if the next step is for the same key. If HAS_PAYLOAD is
-- added to the operation, nine doubles follow: see steps.lua. ARGV[1 + n] is the terms numbered n.
local ACQUIRE, SETTLE, RESET, BLOCK, HAS_PAYLOAD = 0, 2, 3, 4, 8
local STEP_SIZE, PAYLOAD_SIZE = 4, 72

-- `redis.call`, but an error names its command, which Redis's own message may not. The one error
-- that is not raised is WRONGTYPE from GETRANGE: that returns false, as for an empty key.
local function call(command, ...)
  local reply = redis.pcall(command, ...)
  if type(reply) ~= 'table' or not reply.err then return reply end
  if command == 'GETRANGE' and string.find(reply.err, '^WRONGTYPE') then return false end
  -- From Redis 7 a table keeps the error's code, such as OOM. Before that only text can be raised.
  local message = reply.err .. ' (in ' .. command .. ')'
  error(redis.REDIS_VERSION and { err = message } or message, 0)
end

local now
do
  local time = call('TIME')
  now = time[1] * 1000000 + time[2]
end
-- No clock steps back an hour, so a limit's stored time past this one is corrupt.
local LATEST_TIME = now + 3600000000

-- The TTL of a key that is needed until `ends`. Redis counts it from a whole millisecond, which
-- may be just before `now`. It is text, since Redis would give a large number an exponent.
local ttl_until
do
  local last_millis, last_text
  function ttl_until(ends)
    local MAX_MILLIS, millis = 4e12, (ends - now) / 1000
    millis = millis < MAX_MILLIS and millis - millis % 1 + 2 or MAX_MILLIS
    if millis ~= last_millis then last_millis, last_text = millis, string.format('%d', millis) end
    return last_text
  end
end

-- a * b divided by c, and the remainder. Doubles are exact only to 2^53, so a larger product is
-- built five bits of b at a time. Needs b < 2^40 and c < 2^47.
local function muldiv(a, b, c)
  local product = a * b
  if product < 9e15 then
    local rest = product % c
    return (product - rest) / c, rest
  end
  local low, quotient, rest, scale = a % c, 0, 0, 2 ^ 35
  while scale >= 1 do
    local sum = rest * 32 + low * (math.floor(b / scale) % 32)
    rest = sum % c
    quotient, scale = quotient * 32 + (sum - rest) / c, scale / 32
  end
  return (a - low) / c * b + quotient, rest
end
