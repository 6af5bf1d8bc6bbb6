"""What a Torque job asks for, read as Maui reads it. A bad request raises ValueError."""

import re
from collections import Counter
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from wikibridge.adapters.pbs.site import PbsSite
from wikibridge.adapters.pbs.values import Attributes, count, flag, group, megabytes, size
from wikibridge.model import Bound, Job, Request
from wikibridge.protocol.extensions import apply_extensions

GPUS = "gpus"
_GPU_MODES = frozenset(
    {"exclusive", "exclusive_thread", "exclusive_process", "shared", "default", "reseterr"}
)
_EXTENSIONS = ("qos", "advres", "partition", "naccesspolicy", "flags", "jobflags", "hostlist")
_DEPEND = re.compile(r"DEPEND\s*[:=][^;?]*", re.IGNORECASE)
_WHOLE_HARDWARE = ("node", "socket", "numanode")


class _Part(Struct, frozen=True):
    """One part of `nodes=`, such as `2:ppn=4:fast`."""

    nodes: int = 1
    host: str = ""
    ppn: int = 0
    gpus: int = 0
    features: frozenset[str] = frozenset()


def with_request(job: Job, attributes: Attributes, site: PbsSite) -> Job:
    wants = group(attributes, "Resource_List")
    requests = list(_numa_requests(attributes)) or _processor_requests(wants, site)
    gres = dict(_generic_resources(wants.get("gres", "")))
    gpus = gres.pop(GPUS, 0)
    queue = site.queues.get(job.job_class)
    everywhere = queue.features if queue else frozenset()
    choices = [everywhere | _names(choice) for choice in wants.get("feature", "").split("|")]
    procs = sum(request.tasks * request.procs for request in requests)

    def each_task(request: Request, for_job: str, for_process: str) -> int:
        share = megabytes(size(wants.get(for_job, "")) * request.procs, procs)
        return max(share, megabytes(size(wants.get(for_process, "")) * request.procs))

    def completed(request: Request) -> Request:
        own = request.features[0] if request.features else frozenset()
        features = tuple(own | choice for choice in choices)
        disk = max(request.disk, megabytes(size(wants.get("file", ""))))
        return replace(
            request,
            memory=max(request.memory, each_task(request, "mem", "pmem")),
            swap=max(request.swap, each_task(request, "vmem", "pvmem")),
            # Moms report their disk only if told which one; else nobody can plan for it.
            disk=disk if site.reports_disk else 0,
            gres=(*request.gres, *gres.items()),
            node_gres=request.node_gres or (((GPUS, gpus),) if gpus else ()),
            features=features if all(features) else (),
            arch=wants.get("arch", request.arch),
            os=wants.get("opsys", request.os),
        )

    requests = [completed(request) for request in requests]
    first = requests[0]
    if "host" in wants and not first.hosts:
        first = replace(first, hosts=tuple((host, 1) for host in wants["host"].split("+")))
    licences = tuple(_generic_resources(wants.get("software", "")))
    first = replace(first, node_gres=first.node_gres + licences)
    alone = flag(attributes.get("node_exclusive"))
    job = replace(job, requests=(first, *requests[1:]), node_access="SINGLEJOB" if alone else "")
    items = [f"{name}:{wants[name]}" for name in _EXTENSIONS if name in wants]
    if "x" in attributes:
        items.append(_DEPEND.sub(_keeping_indices, attributes["x"]))
    if not items:
        return job
    job = apply_extensions(job, ";".join(items))
    return replace(job, depends=tuple(replace(d, job=_full_id(d.job, job.id)) for d in job.depends))


def _keeping_indices(extension: re.Match[str]) -> str:
    """In an extension's list, a bare bracket would part an array's job from its index."""
    return extension[0].replace("[", "%5B").replace("]", "%5D")


def _full_id(given: str, own_id: str) -> str:
    """Torque's commands take `200`, and `200.head`, for job `200.head.example.org`."""
    number, _, server = given.partition("@")[0].partition(".")
    _, dot, own_server = own_id.partition(".")
    shorter, longer = sorted((f"{server}.", f"{own_server}."), key=len)
    same = shorter == "." or longer.startswith(shorter)
    return number + dot + own_server if same and number[:1].isdigit() else given


def _processor_requests(wants: Attributes, site: PbsSite) -> list[Request]:
    nodes = wants.get("nodes", "")
    anywhere, together = count(wants.get("procs", "0")), count(wants.get("ncpus", "0"))
    if "select" in wants and not (nodes or anywhere or together):
        nodes = wants["select"].replace("ncpus=", "ppn=")
    # qsub refuses ncpus with nodes, so where both appear, one is a queue's default.
    if together > 1 and nodes in ("", "1"):
        return [Request(procs=together)]
    requests = _node_requests(nodes, site) if nodes else []
    if anywhere:
        requests.append(Request(tasks=anywhere))
    return requests or [Request()]


def _node_requests(text: str, site: PbsSite) -> list[Request]:
    requests = []
    named: dict[str, _Part] = {}
    for part in (_part(piece, site) for piece in text.partition("#")[0].split("+")):
        if not part.host:
            requests.append(_counted(part, site, alone="+" not in text))
        elif earlier := named.get(part.host):
            named[part.host] = replace(
                earlier, ppn=earlier.ppn + part.ppn, gpus=earlier.gpus + part.gpus
            )
        else:
            named[part.host] = part
    alike: dict[Request, list[tuple[str, int]]] = {}
    for host, part in named.items():
        alike.setdefault(_on_each_node(part), []).append((host, part.ppn))
    return [
        replace(request, tasks=sum(ppn for _, ppn in hosts), hosts=tuple(hosts))
        for request, hosts in alike.items()
    ] + requests


def _part(text: str, site: PbsSite) -> _Part:
    items = text.split(":")
    nodes = count(items.pop(0)) if items[0].isdigit() else 1
    numbers: dict[str, int] = {}
    names = []
    for item in items:
        name, sign, value = item.partition("=")
        if not sign:
            names.append(name)
        elif name in ("ppn", GPUS):
            numbers[name] = count(value)
        else:
            raise ValueError(f"{name}= is not supported in a list of nodes")
    if nodes == 0 or numbers.get("ppn") == 0:
        raise ValueError(f"{text} asks for no processors")
    host = next((name for name in names if name in site.node_names), "")
    features = frozenset(names) - {host, ""} - (_GPU_MODES if GPUS in numbers else frozenset())
    ppn = numbers.get("ppn", 1) * nodes if host else numbers.get("ppn", 0)
    return _Part(nodes, host, ppn, numbers.get(GPUS, 0), features)


def _on_each_node(part: _Part) -> Request:
    return Request(
        node_gres=((GPUS, part.gpus),) if part.gpus else (),
        features=(part.features,) if part.features else (),
    )


def _counted(part: _Part, site: PbsSite, *, alone: bool) -> Request:
    """In Maui's guide, `nodes=2:ppn=4` means eight tasks in fours, unless EXACTNODE is set."""
    ppn = part.ppn or 1
    # GPUs are asked for by the node.
    exact = site.exact_nodes or part.gpus > 0 or (part.nodes == 1 and (ppn > 1 or not alone))
    return replace(
        _on_each_node(part),
        tasks=part.nodes * ppn,
        nodes=part.nodes if exact else 0,
        tasks_per_node=ppn if exact else 0,
        task_group=0 if exact or (alone and ppn == 1) else ppn,
        bounds=(Bound("procs", "==", ppn),) if site.exact_procs and part.ppn else (),
    )


def _numa_requests(attributes: Attributes) -> Iterator[Request]:
    """Read each `-L tasks=...`."""
    if "req_information.task_count.0" not in attributes:
        return
    parts: dict[str, dict[str, str]] = {}
    for key, text in group(attributes, "req_information").items():
        name, _, index = key.partition(".")
        parts.setdefault(index, {})[name] = text
    for wants in (part for part in parts.values() if "task_count" in part):
        if wants.get("lprocs") == "all" or any(name in wants for name in _WHOLE_HARDWARE):
            raise ValueError("-L is supported only with a number of lprocs and without place")
        if unsupported := wants.keys() & {"mics", "reqattr", "maxtpn"}:
            raise ValueError(f"-L is not supported with {min(unsupported)}")
        gres = dict(_generic_resources(wants.get("gres", "")))
        if gpus := count(wants.get(GPUS, "0")):
            gres[GPUS] = gpus
        features = _names(wants.get("features", ""))
        yield Request(
            tasks=max(1, count(wants["task_count"])),
            procs=max(1, count(wants.get("lprocs", "1"))),
            memory=megabytes(size(wants.get("memory", ""))),
            swap=megabytes(size(wants.get("swap", ""))),
            disk=megabytes(size(wants.get("disk", ""))),
            gres=tuple(gres.items()),
            features=(features,) if features else (),
            arch=wants.get("arch", ""),
            os=wants.get("opsys", ""),
        )


def _generic_resources(text: str) -> Iterator[tuple[str, int]]:
    """Read `matlab:2+ansys`; some write the number after a plus sign."""
    amounts: Counter[str] = Counter()
    for name, amount in re.findall(r"([^:+%,]+)(?:[:+](\d+)(?![^:+%,]))?", text):
        amounts[name] += count(amount or "1")
    return iter((+amounts).items())


def _names(text: str) -> frozenset[str]:
    return frozenset(re.findall("[^:,&]+", text))
