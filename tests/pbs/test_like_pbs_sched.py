"""Each request gets from wikibridge what it gets from OpenPBS's own scheduler."""

import re

RESOURCES = {
    "ngpus": "long,flag=nh",
    "scratch": "size,flag=nh",
    "share": "float,flag=nh",
    "speed": "long,flag=h",
    "fast": "boolean,flag=h",
    "rack": "string,flag=h",
    "apps": "string_array,flag=h",
    "licence": "long,flag=q",
    "zone": "string",
}
VALUES = {
    "n1": ("rack=5", "fast=True", "scratch=100gb", 'apps="blast,gromacs"', "speed=3000"),
    "n2": ("rack=7", "share=1.5", "apps=blast", "speed=2000"),
    "n3": ("rack=7", "ngpus=2"),
    "n3[0]": ("rack=7", "scratch=10gb"),
    "n3[1]": ("rack=7", "fast=True"),
}
# One job of one processor runs on n1 throughout.
REQUESTS = [
    "select=1:ncpus=3",
    "select=1:ncpus=4:mem=1gb",
    "select=1:ncpus=8",
    "select=1:ncpus=9",
    "select=1:ncpus=1:mem=6gb",
    "select=1:ncpus=0:mem=1gb",
    "select=5:ncpus=3",
    "select=7:ncpus=2:mem=1500kb:mpiprocs=2",
    "select=3:ncpus=1,place=scatter",
    "select=4:ncpus=1,place=scatter",
    "select=1:ncpus=1+1:ncpus=4+1:ncpus=6,place=scatter",
    "select=4:ncpus=1,place=vscatter",
    "select=5:ncpus=1,place=vscatter",
    "select=1:ncpus=6+1:ncpus=1,place=vscatter",
    "select=2:ncpus=2,place=pack",
    "select=1:ncpus=2+1:ncpus=2,place=pack",
    "select=1:ncpus=4+2:ncpus=2,place=pack",
    "select=3:ncpus=3,place=pack",
    "select=2:ncpus=1,place=free:excl",
    "select=1:ncpus=1:host=n3,place=excl",
    "select=1:ncpus=1:host=n1,place=excl",
    "select=1:ncpus=1:vnode=n3[1],place=exclhost",
    "select=2:ncpus=1,place=scatter:exclhost",
    "select=2:ncpus=2,place=group=rack",
    "select=3:ncpus=1,place=scatter:group=rack",
    "select=2:ncpus=1:apps=blast,place=scatter:group=apps",
    "select=1:ncpus=2:ngpus=1",
    "select=3:ncpus=1:ngpus=1",
    "select=1:scratch=100gb+1:scratch=10gb",
    "select=1:scratch=101gb",
    "select=2:share=0.75",
    "select=1:share=1.6",
    "select=1:rack=7",
    "select=1:rack=6",
    "select=2:ncpus=3:fast=True",
    "select=1:fast=False",
    "select=1:apps=gromacs",
    "select=1:speed=2500",
    "select=2:speed=2500",
    "select=1:host=N2",
    "select=1:arch=solaris",
    "nodes=2:ppn=2:fast,mem=3gb",
    "ncpus=2,vmem=1gb",
    "licence=2",
    "licence=3",
    "zone=east",
    "zone=west",
]
# pbs_sched consumes a number within one job even if its definition says that it is not consumed.
DIFFERENT = {
    "select=1:speed=2500": ("(n1:speed=2500:ncpus=1)", "(n1:ncpus=1)"),
    "select=2:speed=2500": ("", "(n1:ncpus=1)+(n1:ncpus=1)"),
}


def what_it_got(exec_vnode):
    """Each chunk as a set of vnodes with their resources, in no order."""
    chunks = re.findall(r"\(([^)]*)\)", exec_vnode)
    return sorted(
        sorted(sorted(piece.split(":")) for piece in chunk.split("+")) for chunk in chunks
    )


async def test_requests_get_what_pbs_sched_gives_them(on_openpbs):
    pbs = on_openpbs
    pbs.qmgr(*(f"create resource {name} type={kind}" for name, kind in RESOURCES.items()))
    pbs.qmgr(*(f"set node {n} resources_available.{v}" for n in VALUES for v in VALUES[n]))
    pbs.qmgr("set server resources_available.licence = 2, resources_available.zone = east")
    checked = ", ".join(name for name in RESOURCES if name != "fast")
    config = "/var/spool/pbs/sched_priv/sched_config"
    pbs.sh(f"sed -i 's/^resources: \"/&{checked}, /' {config}; pbs_sched >/dev/null 2>&1")
    pbs.sh(f"qrun -H '(n1:ncpus=1)' {pbs.qsub(script='sleep 3000')}")

    def finish(job):
        got = pbs.field(job, "exec_vnode")
        pbs.purge(job)
        return got

    theirs, ours = {}, {}
    pbs.qmgr("set server scheduling = True")
    for request in REQUESTS:
        job = pbs.qsub(f"-l '{request}'")
        pbs.until(f"qstat -f {job} | grep 'comment = '")
        theirs[request] = finish(job)
    pbs.qmgr("set server scheduling = False")
    async with pbs.scheduling():
        for request in REQUESTS:
            job = pbs.qsub(f"-l '{request}'")
            await pbs.cycle()
            ours[request] = finish(job)
    assert 30 <= sum(map(bool, theirs.values())) <= len(REQUESTS) - 10
    unlike = (r for r in REQUESTS if what_it_got(theirs[r]) != what_it_got(ours[r]))
    assert {request: (theirs[request], ours[request]) for request in unlike} == DIFFERENT
