-- The Redis implementation of sliding_window.py, which describes the algorithm and the layout.
-- Here a log is its total cost and a string of (expiry, cost) pairs of doubles.
--
-- KEYS: for each request, the key of its log and the key of its retry queue. If any request
--   requires a current log, the key of the invalidation log follows.
-- ARGV[1]: doubles. The operation and the time (0 for the server's), then seven for each request:
--   limit, period, cost, dry-run group (0 if enforced), retry mode, TTL, and either whether it
--   requires a current log or, for a refund, the reservation's expiry.
-- Reply: six doubles for each request: has_capacity, remaining, wait_seconds, expires_at,
--   is_retry_reserved and should_delay. It is empty if a required log is stale.
-- To restore logs, KEYS has only their keys, and they follow the header in ARGV.
local BUCKET_COUNT = 64
local MAX_RETRY_SLOT_SECONDS = 15
local MAX_DELAY_SECONDS = 0.1
local MAX_BATCH_TTL = 1
local INVALIDATION_PERIOD = 31622400
local INVALIDATION_MARGIN = 0.001
local CONSUME = 1
local REFUND = 2
local RESTORE = 3
local DELAY_OR_RESERVE = 2
local ENFORCED = 0
local ENTRY_BYTES = 16
local REQUEST_BYTES = 56
local FIRST_REQUEST_OFFSET = 17
local pack = struct.pack
local unpack = struct.unpack

local operation, now = unpack('<dd', ARGV[1])
if now == 0 then
  local time = redis.call('TIME')
  now = time[1] + time[2] / 1e6
end

local function remove_expired(total, entries, timestamp)
  local offset = 1
  while offset < #entries do
    local expires_at, cost = unpack('<dd', entries, offset)
    if expires_at > timestamp then break end
    total = total - cost
    offset = offset + ENTRY_BYTES
  end
  return total, offset == 1 and entries or entries:sub(offset)
end

local function load_log(key, timestamp)
  local encoded_log = redis.call('GET', key)
  if not encoded_log then return 0, '' end
  return remove_expired(unpack('<d', encoded_log), encoded_log:sub(9), timestamp)
end

local function get_last_expiry(entries)
  return (unpack('<d', entries, #entries - ENTRY_BYTES + 1))
end

local function save_log(key, total, entries)
  if total == 0 then return redis.call('DEL', key) end
  local key_ttl = math.ceil(get_last_expiry(entries) - now) + 1
  redis.call('SET', key, pack('<d', total) .. entries, 'EX', string.format('%d', key_ttl))
end

local function get_available_at(total, entries, max_total)
  local offset = 1
  local expires_at = 0
  local cost
  while total > max_total do
    expires_at, cost, offset = unpack('<dd', entries, offset)
    total = total - cost
  end
  return expires_at
end

local function add_entry(total, entries, cost, expires_at, limit, period)
  if total > 0 then
    local last_expiry, last_cost = unpack('<dd', entries, #entries - ENTRY_BYTES + 1)
    local bucket_start = expires_at - math.fmod(expires_at, period / BUCKET_COUNT)
    if expires_at <= last_expiry or (limit > BUCKET_COUNT and bucket_start <= last_expiry) then
      local merged = pack('<dd', math.max(expires_at, last_expiry), last_cost + cost)
      return total + cost, entries:sub(1, -ENTRY_BYTES - 1) .. merged
    end
  end
  return total + cost, entries .. pack('<dd', expires_at, cost)
end

-- Redis creates every function again for each call, so rare ones are defined in their branches.
if operation == REFUND then
  local function refund_entry(key, period, cost, reserved_expiry)
    local total, entries = load_log(key, now)
    for offset = 1, #entries, ENTRY_BYTES do
      local expires_at, entry_cost = unpack('<dd', entries, offset)
      if expires_at >= reserved_expiry then
        if reserved_expiry <= math.max(now, expires_at - period / BUCKET_COUNT) then return end
        local reduced = entry_cost > cost and pack('<dd', expires_at, entry_cost - cost) or ''
        entries = entries:sub(1, offset - 1) .. reduced .. entries:sub(offset + ENTRY_BYTES)
        return save_log(key, total - math.min(entry_cost, cost), entries)
      end
    end
  end

  for index = 1, #KEYS / 2 do
    local offset = FIRST_REQUEST_OFFSET + REQUEST_BYTES * (index - 1)
    local _, period, cost, _, _, _, reserved_expiry = unpack('<ddddddd', ARGV[1], offset)
    refund_entry(KEYS[2 * index - 1], period, cost, reserved_expiry)
  end
  return ''
end

if operation == RESTORE then
  for index, key in ipairs(KEYS) do
    local encoded_log = ARGV[index + 1]
    local total, entries = remove_expired(unpack('<d', encoded_log), encoded_log:sub(9), now)
    if total > load_log(key, now) then save_log(key, total, entries) end
  end
  return ''
end

local requests = {}
local exceeded_groups = {}
for index = 1, #KEYS / 2 do
  local key = KEYS[2 * index - 1]
  local offset = FIRST_REQUEST_OFFSET + REQUEST_BYTES * (index - 1)
  local limit, period, cost, group, retry_mode, ttl, requires_current =
    unpack('<ddddddd', ARGV[1], offset)
  local total, entries = load_log(key, now)
  local latest_valid_expiry = now + period + (limit > BUCKET_COUNT and MAX_BATCH_TTL or 0)
  if total > 0 and get_last_expiry(entries) > latest_valid_expiry then
    -- The clock has stepped back.
    local shift = get_last_expiry(entries) - (now + period)
    entries = entries:gsub('(........)(........)', function(packed_expiry, packed_cost)
      return pack('<d', unpack('<d', packed_expiry) - shift) .. packed_cost
    end)
    save_log(key, total, entries)
  end
  if total + math.max(cost, 1) > limit then
    exceeded_groups[group] = true
  elseif requires_current > 0 then
    if total == 0 then return '' end
    local invalidations = redis.call('GET', KEYS[#KEYS])
    local invalidated_at = invalidations and get_last_expiry(invalidations) - INVALIDATION_PERIOD
    if get_last_expiry(entries) - period < (invalidated_at or 0) + INVALIDATION_MARGIN then
      return ''
    end
  end
  requests[index] = {
    total = total, entries = entries, limit = limit, period = period,
    cost = cost, group = group, retry_mode = retry_mode, ttl = ttl,
  }
end

local replies = {}
local longest_index = nil
local longest_wait = 0
for index, request in ipairs(requests) do
  local total = request.total
  local entries = request.entries
  local limit = request.limit
  local required = math.max(request.cost, 1)
  if total + required > limit then
    local wait_seconds = get_available_at(total, entries, limit - required) - now
    if request.group == ENFORCED and wait_seconds > longest_wait then
      longest_index = index
      longest_wait = wait_seconds
    end
    replies[index] = pack('<dddddd', 0, math.max(limit - total, 0), wait_seconds, 0, 0, 0)
  else
    local expires_at = 0
    local is_refused = exceeded_groups[ENFORCED] or exceeded_groups[request.group]
    if operation == CONSUME and request.cost > 0 and not is_refused then
      total, entries =
        add_entry(total, entries, request.cost, now + request.ttl, limit, request.period)
      save_log(KEYS[2 * index - 1], total, entries)
      expires_at = get_last_expiry(entries)
    end
    local wait_seconds = total > 0 and unpack('<d', entries) - now or 0
    replies[index] = pack('<dddddd', 1, limit - total, wait_seconds, expires_at, 0, 0)
  end
end

local refused = operation == CONSUME and requests[longest_index]
if refused and refused.retry_mode > 0 and refused.period <= MAX_RETRY_SLOT_SECONDS then
  -- Returns wait_seconds, is_retry_reserved and should_delay.
  local function reserve_retry_slot(queue_key, wait_seconds)
    local period = refused.period
    local total, queue = load_log(queue_key, 0)
    if total == 0 or get_last_expiry(queue) - period <= now then
      total = refused.total
      queue = refused.entries
    end
    local available_at = math.max(
      now + wait_seconds,
      get_last_expiry(queue) - period - 1,
      get_available_at(total, queue, refused.limit - refused.cost))
    local slot_seconds = math.ceil(available_at - now)
    if slot_seconds > wait_seconds + MAX_RETRY_SLOT_SECONDS then return wait_seconds, 0, 0 end
    local can_delay = refused.retry_mode == DELAY_OR_RESERVE
    if can_delay and wait_seconds <= MAX_DELAY_SECONDS and slot_seconds > 1 then
      return wait_seconds, 0, 1
    end
    total, queue = remove_expired(total, queue, now + slot_seconds - 1)
    local expires_at = now + slot_seconds + period
    save_log(queue_key, add_entry(total, queue, refused.cost, expires_at, refused.limit, period))
    return slot_seconds, 1, 0
  end

  local wait_seconds, is_reserved, should_delay =
    reserve_retry_slot(KEYS[2 * longest_index], longest_wait)
  local remaining = math.max(refused.limit - refused.total, 0)
  replies[longest_index] = pack('<dddddd', 0, remaining, wait_seconds, 0, is_reserved, should_delay)
end
return table.concat(replies)
