-- The wikibridge gate. A job asks for a licence whose only unit is locked away in a
-- reservation, so Slurm does not start it until the scheduler takes that licence off.
local GATE = "gate"
-- The partitions whose jobs wait behind it. Empty for all.
local PARTITIONS = ""

-- slurmctld runs as SlurmUser, who may work the gate as root may.
local status = io.open("/proc/self/status")
local SLURM_UID = status and tonumber(status:read("*a"):match("\nUid:%s*(%d+)")) or 0
if status then status:close() end

local RAISED, UNSET, RELEASE = 4294910000, 4294967294, 4294967295

local function governed(asked, partitions)
  if PARTITIONS == "" then return true end
  if asked == nil or asked == "" then
    for name, partition in pairs(partitions) do
      if partition.flag_default == 1 then asked = name end
    end
  end
  -- A job whose partition is not known here is gated. The scheduler frees it if it is Slurm's.
  if asked == nil or asked == "" then return true end
  for name in asked:gmatch("[^,]+") do
    if ("," .. PARTITIONS .. ","):find("," .. name .. ",", 1, true) then return true end
  end
  return false
end

local function gated(licences)
  local kept = {}
  for item in string.gmatch(licences or "", "[^,;]+") do
    if item:match("^[^:*=]+") ~= GATE then kept[#kept + 1] = item end
  end
  kept[#kept + 1] = GATE
  return table.concat(kept, ",")
end

local leader_is_gated = false

function slurm_job_submit(job, partitions, uid)
  -- Slurm takes no update of a scrontab job, so nothing could take the licence off again.
  local ours = not job.cron_job and governed(job.partition, partitions)
  -- Only the first component of a heterogeneous job may hold licences. The rest wait with it.
  if job.het_job_offset > 0 and job.het_job_offset < 65534 then
    if leader_is_gated or not ours then return slurm.SUCCESS end
    slurm.log_user("put first a component that runs in partition %s", PARTITIONS)
    return slurm.ERROR
  end
  leader_is_gated = ours
  if not ours then return slurm.SUCCESS end
  -- Alternatives cannot be combined with the gate, so they are kept for the scheduler to choose.
  if job.licenses and job.licenses:find("|", 1, true) then
    if job.licenses:find("[^%w_.@:|-]") then return slurm.ESLURM_INVALID_LICENSES end
    job.admin_comment = (job.admin_comment or "") .. "wikibridge-licences(" .. job.licenses .. ")"
    job.licenses = ""
  end
  if job.immediate == 1 then
    slurm.log_user("jobs here wait for the scheduler: give it time, as with --immediate=10")
  end
  job.licenses = gated(job.licenses)
  return slurm.SUCCESS
end

-- Without this function an owner could take the licence off. Any change by an ordinary
-- user to a pending job puts it (back) on; a started job's licences are not theirs to change.
function slurm_job_modify(job, record, partitions, uid)
  if uid == 0 or uid == SLURM_UID then
    -- The scheduler takes back a start's raised priority by naming a lower one and a nice value.
    -- Made a release here, that lets Slurm calculate the priority, and can end nobody's hold.
    local lowers = record.priority > RAISED and job.priority > 0 and job.priority <= RAISED
    if lowers and job.nice ~= UNSET then job.priority = RELEASE end
    return slurm.SUCCESS
  end
  if not governed(job.partition or record.partition, partitions) then return slurm.SUCCESS end
  -- A later component of a heterogeneous job waits with the first, and holds no licences.
  local offset = record.het_job_offset
  if offset > 0 and offset < 65534 then
    return job.licenses == nil and slurm.SUCCESS or slurm.ESLURM_ACCESS_DENIED
  end
  local pending = record.job_state % 256 == 0
  local alternatives = (record.admin_comment or ""):find("wikibridge-licences(", 1, true)
  if job.licenses ~= nil and (alternatives or not pending) then
    -- One request serves all of an array's tasks, so the licences may be ours from the last task.
    if gated(job.licenses) ~= gated(record.licenses) then return slurm.ESLURM_ACCESS_DENIED end
    job.licenses = record.licenses or ""
  end
  if pending then job.licenses = gated(job.licenses or record.licenses) end
  return slurm.SUCCESS
end
