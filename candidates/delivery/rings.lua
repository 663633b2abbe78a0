-- The timelines of one bucket. KEYS[1] is the bucket's mark. ARGV[1] names the operation, and ARGV[2] is
-- the stamp that SQL says the bucket has reached. rings.py describes the layout.

local CURSOR = '>I4I4I4I4'  -- capacity, next slot, and the floor in halves: a Lua number holds 53 bits
local CURSOR_BYTES, HEADER_BYTES = 16, 64
local BUILDING_MS, DAY_MS = 10000, 86400000
local mark, operation, reached = KEYS[1], ARGV[1], tonumber(ARGV[2])

local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]

local function run_id()
  local info = redis.pcall('INFO', 'server')
  return type(info) == 'string' and string.match(info, 'run_id:(%x+)') or ''
end

-- A mark that is lost or behind SQL starts a new epoch, which voids the bucket's timelines. So does a
-- writer on another server process, or its stamp could hide a write that a restart or failover lost.
local function check_mark(writing)
  local epoch, stamp, server = unpack(redis.call('HMGET', mark, 'epoch', 'stamp', 'server'))
  stamp = tonumber(stamp) or -1
  local stale = stamp < reached or (writing and server ~= run_id())
  if stale or writing then
    stamp = math.max(now, stamp + 1, reached + 1)
    redis.call('HSET', mark, 'stamp', string.format('%.0f', stamp))
  end
  if stale then
    epoch = string.sub(redis.sha1hex(string.format('%.0f %.0f', now, stamp)), 1, 16)
    redis.call('HSET', mark, 'epoch', epoch, 'server', run_id())
  end
  return epoch, stamp
end

-- Writes entries over the oldest, and raises the floor to the highest of those. False with no timeline.
local function append(key, entries)
  local cursor = redis.call('GETRANGE', key, '0', '15')
  if #cursor < CURSOR_BYTES then return false end
  local capacity, slot, high, low = struct.unpack(CURSOR, cursor)
  while #entries > 0 do
    local room = (capacity - slot) * 8
    local part, offset = string.sub(entries, 1, room), HEADER_BYTES + slot * 8
    local lost = redis.call('GETRANGE', key, offset, offset + #part - 1)
    for at = 1, #lost, 8 do
      local lost_high, lost_low = struct.unpack('>I4I4', lost, at)
      if lost_high > high or (lost_high == high and lost_low > low) then high, low = lost_high, lost_low end
    end
    redis.call('SETRANGE', key, offset, part)
    if #part == room and #lost == 0 then  -- full at last: give back the room that Redis set aside to grow
      redis.call('SET', key, redis.call('GET', key), 'KEEPTTL')
    end
    slot, entries = (slot + #part / 8) % capacity, string.sub(entries, room + 1)
  end
  redis.call('SETRANGE', key, '0', struct.pack(CURSOR, capacity, slot, high, low))
  return true
end

local function may_rebuild(per_second)
  if redis.call('HGET', mark, 'second') ~= time[1] then
    redis.call('HSET', mark, 'second', time[1], 'rebuilds', 0)
  end
  return redis.call('HINCRBY', mark, 'rebuilds', 1) <= per_second
end

if operation == 'push' then
  local _, stamp = check_mark(true)
  local written = {}
  for i = 2, #KEYS do
    written[i - 1] = append(KEYS[i], ARGV[i + 1]) and '\1' or '\0'
  end
  return {stamp, table.concat(written)}
end

if operation == 'read' then
  local key, reads, readers = KEYS[2], KEYS[3], KEYS[4]
  local version, blank, lifetime, per_second = ARGV[3], ARGV[4], ARGV[5], tonumber(ARGV[6])
  local identity = check_mark(false) .. version
  redis.call('PFADD', readers, key)
  if redis.call('INCR', reads) == 1 then
    redis.call('PEXPIRE', reads, DAY_MS)
    redis.call('PEXPIRE', readers, DAY_MS)
  end
  local ring = redis.call('GET', key)
  if ring and string.sub(ring, CURSOR_BYTES + 1, CURSOR_BYTES + #identity) == identity then
    if string.byte(ring, HEADER_BYTES - 7) >= 128 then return {'busy', ''} end
    redis.call('PEXPIRE', key, lifetime)
    return {'hit', ring}
  end
  if not may_rebuild(per_second) then return {'busy', ''} end
  -- From here on the timeline receives pushes, so that none falls between SQL's answer and `finish`.
  ring = string.sub(blank, 1, CURSOR_BYTES) .. identity .. string.sub(blank, -8)
  redis.call('SET', key, ring, 'PX', BUILDING_MS)
  return {'build', ring}
end

if operation == 'finish' then
  local key, claim, built, lifetime = KEYS[2], ARGV[3], ARGV[4], ARGV[5]
  local ring = redis.call('GET', key)
  -- The claim must stand, and its floor must not have moved.
  if not ring or string.sub(ring, 9, HEADER_BYTES) ~= string.sub(claim, 9) then return 0 end
  redis.call('SET', key, built, 'PX', lifetime)
  append(key, string.sub(ring, HEADER_BYTES + 1))
  return 1
end
