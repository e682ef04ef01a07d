-- Returns two lists of what this server lacks: features without which no decision is correct, and
-- commands that only some operations use. KEYS[1] is a scratch key.

local key, required, optional = KEYS[1], {}, {}
local DENIAL_PHRASES = {
  'unknown', 'noperm', 'no permissions', "can't run", 'not allowed', 'not supported',
}

-- The error of a command that is unknown or forbidden. Others, such as OOM, are transient.
local function find_denial(...)
  local succeeded, reply = pcall(redis.pcall, ...)
  local message = type(reply) == 'table' and reply.err or not succeeded and tostring(reply)
  if not message then return nil end
  for _, phrase in ipairs(DENIAL_PHRASES) do
    if string.find(string.lower(message), phrase, 1, true) then return message end
  end
end

local denial = find_denial('TIME')
if denial then required[#required + 1] = 'TIME in scripts (' .. denial .. ')' end

-- Stored values hold integers of up to 7 bytes, and arguments hold doubles.
local formats = {
  { '<I5', 2 ^ 32 + 1, '\1\0\0\0\1' },
  { '<I6', 2 ^ 40 + 1, '\1\0\0\0\0\1' },
  { '<I7', 2 ^ 48 + 1, '\1\0\0\0\0\0\1' },
  { '<d', 2, '\0\0\0\0\0\0\0\64' },
}
for _, case in ipairs(formats) do
  local format, number, bytes = case[1], case[2], case[3]
  local succeeded, is_exact = pcall(function()
    return struct.pack(format, number) == bytes and struct.unpack(format, bytes) == number
  end)
  if not (succeeded and is_exact) then
    required[#required + 1] = 'an exact struct.pack for ' .. format
  end
end

-- Only SET creates the key, and gives it a TTL.
local commands = {
  { 'ZCOUNT', key, '0', '0' }, { 'ZSCORE', key, 'x' }, { 'ZREM', key, 'x' },
  { 'ZREMRANGEBYSCORE', key, '0', '0' }, { 'ZADD', key, 'XX', '0', 'x' },
  { 'MGET', key }, { 'GETRANGE', key, '0', '0' }, { 'STRLEN', key }, { 'SETRANGE', key, '0', '' },
  { 'PTTL', key }, { 'PEXPIRE', key, '1' }, { 'SET', key, '', 'PX', '1' }, { 'DEL', key },
}
for _, command in ipairs(commands) do
  if find_denial(unpack(command)) then optional[#optional + 1] = command[1] end
end

return { required, optional }
