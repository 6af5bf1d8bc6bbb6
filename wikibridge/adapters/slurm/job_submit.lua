-- The wikibridge gate. Every job asks for a licence whose only unit is locked away in a
-- reservation, so Slurm starts nothing until root takes that licence off a job.
local GATE = "gate"

local function gated(licences)
  local kept = {}
  for item in string.gmatch(licences or "", "[^,;]+") do
    if item:match("^[^:*]+") ~= GATE then kept[#kept + 1] = item end
  end
  kept[#kept + 1] = GATE
  return table.concat(kept, ",")
end

function slurm_job_submit(job, partitions, uid)
  job.licenses = gated(job.licenses)
  return slurm.SUCCESS
end

-- Without this function an owner could take the licence off. Any change by an ordinary
-- user to a pending job puts it (back) on; a started job's licences are not theirs to change.
function slurm_job_modify(job, record, partitions, uid)
  if uid == 0 then return slurm.SUCCESS end
  if record.job_state % 256 == 0 then
    job.licenses = gated(job.licenses or record.licenses)
  elseif job.licenses ~= nil then
    return slurm.ESLURM_ACCESS_DENIED
  end
  return slurm.SUCCESS
end
