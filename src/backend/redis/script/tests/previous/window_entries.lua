-- A window's entries while a call changes them. Each holds a running total, so a change to one
-- moves all the later ones. To pay for that once a call, changes are made to a list of pieces and
-- the bytes are rewritten only by `save`.
--
-- `state.pieces` is in order. A piece covers the entries from its `first` to the next piece, and is:
--   { first, moved, shift }  stored entries, whose index has grown by `moved` and total by `shift`
--   { first, time, shift }   one new entry, whose total is `shift`
-- The stored entries are at `state.offset` in the value of `state.key`, and there are `state.stored`.

-- How many entries of a long log are fetched at once, and how many are given new totals at once.
local ENTRIES_PER_FETCH, ENTRIES_PER_PACK = 32, 128

-- The stored entries `from` to `to`, packed.
local function stored_span(state, from, to)
  local first, last = state.offset + (from - 1) * ENTRY_SIZE, state.offset + to * ENTRY_SIZE
  local key = state.key
  if last <= #key.value then return sub(key.value, first + 1, last) end
  return call('GETRANGE', key.name, format('%d', first), format('%d', last - 1))
end

local function stored_entry(state, at)
  local value, last = state.key.value, state.offset + at * ENTRY_SIZE
  if last <= #value then return read(ENTRY, value, last - ENTRY_SIZE + 1) end
  local within = (at - 1) % ENTRIES_PER_FETCH
  local from, pages = at - within, state.pages or {}
  if not pages[from] then
    state.pages, pages[from] = pages, stored_span(state, from, math.min(from + ENTRIES_PER_FETCH - 1, state.stored))
  end
  return read(ENTRY, pages[from], within * ENTRY_SIZE + 1)
end

-- The position in `pieces` of the one that holds entry `at`.
local function find_piece(pieces, at)
  local low, high = 1, #pieces
  while low < high do
    local middle = (low + high + 1) / 2
    middle = middle - middle % 1
    if pieces[middle].first <= at then low = middle else high = middle - 1 end
  end
  return low
end

-- The time and running total of one entry.
local function entry(state, at)
  if at == state.len then return state.newest, state.total end
  local piece = state.pieces[find_piece(state.pieces, at)]
  if piece.time then return piece.time, piece.shift % WRAP end
  local time, total = stored_entry(state, at - piece.moved)
  return time, (total + piece.shift) % WRAP
end

-- Makes a piece begin at entry `at`, and returns its position.
local function split(state, at)
  local pieces = state.pieces
  if at > state.len then return #pieces + 1 end
  local i = find_piece(pieces, at)
  local piece = pieces[i]
  if piece.first == at then return i end
  table.insert(pieces, i + 1, { first = at, moved = piece.moved, shift = piece.shift })
  return i + 1
end

-- Adds `places` to the indexes and `change` to the totals, from the piece at position `from` on.
local function displace(state, from, places, change)
  local pieces = state.pieces
  for i = from, #pieces do
    local piece = pieces[i]
    piece.first, piece.shift = piece.first + places, piece.shift + change
    if piece.moved then piece.moved = piece.moved + places end
  end
  state.len, state.total = state.len + places, (state.total + change) % WRAP
end

-- Puts an entry that holds `amount` at `at`. `before` is the running total ahead of it.
local function insert_entry(state, at, time, before, amount)
  local i = split(state, at)
  if at > state.len then state.newest = time end
  displace(state, i, 1, amount)
  table.insert(state.pieces, i, { first = at, time = time, shift = before + amount })
end

-- Takes out the entry `at`, which holds `amount`.
local function remove_entry(state, at, amount)
  local i = split(state, at)
  split(state, at + 1)
  if at == state.len then state.newest = at > state.start and entry(state, at - 1) or 0 end
  table.remove(state.pieces, i)
  displace(state, i, -1, -amount)
end

-- The live entries of the piece at position `i`: none if the first is past the last.
local function bounds(state, i)
  local first, following = state.pieces[i].first, state.pieces[i + 1]
  return first > state.start and first or state.start, following and following.first - 1 or state.len
end

-- The position of the stored piece with the most live entries, or nil if there is none.
local function longest_piece(state)
  local longest, most = nil, 0
  for i = 1, #state.pieces do
    local first, last = bounds(state, i)
    if state.pieces[i].moved and last - first >= most then longest, most = i, last - first end
  end
  return longest
end

-- Adds packed entries to `parts`, with `shift` added to their totals. `pack` keeps the low five
-- bytes of a total, which wraps it.
local function add_shifted(parts, packed, shift)
  for at = 1, #packed, ENTRIES_PER_PACK * ENTRY_SIZE do
    local count = math.min((#packed - at + 1) / ENTRY_SIZE, ENTRIES_PER_PACK)
    local layout = '<' .. string.rep(sub(ENTRY, 2), count)
    local numbers = { read(layout, packed, at) }
    for i = 2, 2 * count, 2 do numbers[i] = numbers[i] + shift end
    parts[#parts + 1] = pack(layout, unpack(numbers, 1, 2 * count))
  end
end

-- The live entries of the pieces at positions `from` to `to`, packed, with `rebase` taken off
-- their totals.
local function pack_pieces(state, from, to, rebase)
  local parts = {}
  for i = from, to do
    local piece, first, last = state.pieces[i], bounds(state, i)
    local shift = (piece.shift - rebase) % WRAP
    if first <= last and piece.time then
      parts[#parts + 1] = pack(ENTRY, piece.time, shift)
    elseif first <= last then
      local packed = stored_span(state, first - piece.moved, last - piece.moved)
      if shift == 0 then parts[#parts + 1] = packed else add_shifted(parts, packed, shift) end
    end
  end
  return table.concat(parts)
end
