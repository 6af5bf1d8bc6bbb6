"""What a job asks for, as the commands show it."""

from wikibridge.control.views import RequestView
from wikibridge.model import Request


def request_view(request: Request) -> RequestView:
    per_task = {name: getattr(request, name) for name in ("procs", "memory", "disk", "swap")}
    per_node = {"memory": request.node_memory, **dict(request.node_gres)}
    conditions = {
        "Features": " or ".join(":".join(sorted(names)) for names in request.features),
        "Opsys": request.os,
        "Arch": request.arch,
        "Network": request.network,
        "Node sizes": ", ".join(f"{b.resource} {b.comparison} {b.amount}" for b in request.bounds),
        "HostList": "".join(f"[{name}:{tasks}]" for name, tasks in request.hosts),
        "Excluded": ",".join(sorted(request.excluded_hosts)),
    }
    return RequestView(
        request.tasks,
        request.nodes,
        request.tasks_per_node,
        {name: amount for name, amount in (per_task | dict(request.gres)).items() if amount},
        {name: amount for name, amount in per_node.items() if amount},
        {name: text for name, text in conditions.items() if text},
    )
