"""A small manager that follows the reference, except for the bugs that it is told to have.

It shares no code with the kit's model, and runs in virtual time.
"""

import re
from collections import Counter

import trio
import trio.testing

from wikibridge.conformance.findings import Findings
from wikibridge.conformance.options import Options
from wikibridge.conformance.peer import Peer, read_reply
from wikibridge.conformance.suite import Run

EPOCH = 1_800_000_000
STARTED = ("Running", "Suspended")
TRANSITIONS = {
    "STARTJOB": (("Idle",), "Running"),
    "CANCELJOB": (("Idle", "Hold", *STARTED), "Removed"),
    "SUSPENDJOB": (("Running",), "Suspended"),
    "RESUMEJOB": (("Suspended",), "Running"),
    "REQUEUEJOB": (STARTED, "Idle"),
    "MODIFYJOB": (("Idle",), "Idle"),
}
NAMED = ("1", "2", "3", "4")


class Toy(Peer):
    """Jobs 1 to 4 are for the kit. Of the others, 10 waits, 11 runs, and 12 ends after 7 s."""

    def __init__(self, *bugs, inbound=False, lag=0, skew=0):
        super().__init__("toy", 9)
        self.bugs, self.can_push, self.lag, self.skew = bugs, inbound, lag, skew
        self.requests, self.timers, self.nodes, self.jobs = [], [], {}, {}
        self.opened = None

    def open(self):
        self.opened, then = trio.current_time(), self.now() - 100
        self.nodes = {f"n{n}": {"STATE": "Idle", "CPROC": 4, "APROC": 4} for n in range(1, 5)}
        self.nodes["n5"] = {"STATE": "Down", "CPROC": 4, "APROC": 4}
        for name in (*NAMED, "10", "11", "12"):
            job = {"STATE": "Idle", "UNAME": "ann", "GNAME": "lab", "TASKS": 2, "WCLIMIT": 600}
            self.jobs[name] = job | {"QUEUETIME": then, "STARTTIME": 0}
        for name in ("11", "12"):
            self.jobs[name] |= {"STATE": "Running", "STARTTIME": then, "TASKLIST": "n4:n4"}
        self.nodes["n4"] |= {"STATE": "Busy", "APROC": 0}
        for record in (*self.nodes.values(), *self.jobs.values()):
            record["UPDATETIME"] = then
        self.later(7, lambda: self.move("12", "Completed", "an end", EXITCODE=0))
        if self.has("an end leaves the nodes"):
            self.later(7, lambda: self.move("11", "Completed", "an end", EXITCODE=0))

    def has(self, bug):
        return bug in self.bugs

    def clock(self):
        return EPOCH + trio.current_time()

    def now(self):
        return int(self.clock()) + self.skew

    def later(self, seconds, action):
        self.timers.append((trio.current_time() + seconds, action))

    async def ask(self, payload, findings=None):
        await trio.sleep(0.002)
        if self.opened is None:
            self.open()
        for timer in [timer for timer in self.timers if timer[0] <= trio.current_time()]:
            self.timers.remove(timer)
            timer[1]()
        self.requests.append(payload.decode())
        reply = self.answer(payload.decode()).encode()
        return read_reply(reply, payload, reply, findings or Findings())

    async def ask_in_pieces(self, payload):
        return await self.ask(payload)

    def answer(self, request):
        words = dict(re.findall(r"(\w+)=(\S*)", request))
        command, name = words["CMD"], words["ARG"]
        if command.startswith("GET") and re.fullmatch(r"\d+:.+", name):
            since, *ids = name.split(":")
            table = self.jobs if command == "GETJOBS" else self.nodes
            return "SC=0 ARG=" + listing(self.query(table, int(since), ids))
        if command not in TRANSITIONS or self.has(f"no {command}"):
            if self.has(f"{command} kills"):
                self.move(name, "Removed")
            return "SC=-810 RESPONSE=not supported"
        if name not in self.jobs:
            return "SC=0 RESPONSE=ok" if self.has(f"{command} unknown") else "SC=-700 RESPONSE=who?"
        state = self.jobs[name]["STATE"]
        case = f"{command} {words.get('TYPE', '')} {state}".replace("  ", " ")
        if self.has(f"ignores {case}"):
            return "SC=0 RESPONSE=ok"
        if self.has(f"refuses {case}"):
            return "SC=-700 RESPONSE=no"
        if state not in TRANSITIONS[command][0] and not self.has(f"allows {case}"):
            if self.has(f"refuses and does {case}"):
                self.carry_out(command, name, words)
            return f"SC=-700 RESPONSE=it is {state}"
        if command == "STARTJOB" and (problem := self.unfit(name, words["TASKLIST"].split(":"))):
            if self.has("a refused start keeps processors"):
                self.account({"STATE": "Running", "TASKLIST": words["TASKLIST"]}, -1)
            return f"SC=-913 RESPONSE={problem}"
        if self.lag:
            self.later(self.lag, lambda: self.carry_out(command, name, words))
        else:
            self.carry_out(command, name, words)
        return "SC=0 RESPONSE=ok"

    def unfit(self, name, tasks):
        if len(tasks) != self.jobs[name]["TASKS"] and not self.has("any count of tasks"):
            return "wrong count"
        for node, count in Counter(tasks[:1] if self.has("checks first node") else tasks).items():
            if node not in self.nodes:
                return "no such node"
            blind = self.has("checks first node for Down") and node != tasks[0]
            if self.nodes[node]["STATE"] == "Down" and not (blind or self.has("starts on Down")):
                return "down"
            if count > self.nodes[node]["APROC"] and not self.has("overcommits"):
                return "full"
            if self.has("whole nodes") and self.nodes[node]["STATE"] != "Idle":
                return "taken"
        return ""

    def carry_out(self, command, name, words):
        old, state, fields = dict(self.jobs[name]), TRANSITIONS[command][1], {}
        if command == "STARTJOB":
            tasks = words["TASKLIST"].split(":")
            tasks = sorted(set(tasks)) if self.has("drops repeated nodes") else tasks
            tasks = tasks[:1] * len(tasks) if self.has("uses first node") else tasks
            began = old["QUEUETIME"] if self.has("start time is queue time") else self.now()
            fields = {"TASKLIST": ":".join(tasks), "STARTTIME": began}
        elif command == "REQUEUEJOB" and not self.has("requeue keeps task list"):
            fields = {"TASKLIST": "", "STARTTIME": 0}
        elif command == "MODIFYJOB":
            minute = 1 if self.has("limit in seconds") else 60
            fields = {"WCLIMIT": int(words["TIMELIMIT"]) * minute, "ACCOUNT": words["BANK"]}
        elif command == "CANCELJOB" and self.has("cancel reads as success"):
            state, fields = "Completed", {"EXITCODE": 0}
        if self.has(f"{command} resets start time"):
            fields["STARTTIME"] = self.now()
        if self.has(f"{command} changes owner"):
            fields["UNAME"] = "root"
        self.move(name, state, command, **fields)
        if self.has(f"{command} is undone"):
            self.later(3, lambda: self.move(name, old.pop("STATE"), **old))
        if self.has(f"{command} is undone late"):
            self.later(7, lambda: self.jobs[name]["STATE"] == state and self.move(name, "Idle"))
        if self.has(f"{command} makes a twin"):
            self.jobs[f"{name}.1"] = dict(self.jobs[name])
        for other, job in list(self.jobs.items()):
            if other != name and job["STATE"] in TRANSITIONS[command][0]:
                by_prefix = self.has(f"{command} by prefix") and other.startswith(name)
                if by_prefix or (self.has(f"{command} on the named too") and other in NAMED):
                    self.move(other, state, **fields)

    def move(self, name, state, command="", **fields):
        job, before = self.jobs[name], dict(self.jobs[name])
        job |= fields | {"STATE": state}
        if state in ("Removed", "Completed"):
            job["COMPLETETIME"] = self.now()
        if not self.has(f"{command} keeps update time"):
            job["UPDATETIME"] = self.now()
        if not self.has(f"{command} is not pushed"):
            self.push("JOBS", name, before if self.has(f"{command} pushes the old") else job)
        if self.has(f"{command} is pushed wrongly"):
            self.push("JOBS", name, job | {"STATE": "Completed"})
        if self.has(f"forgets {state}"):
            del self.jobs[name]
        if self.has(f"soon forgets {state}"):
            self.later(2, lambda: self.jobs.pop(name))
        if self.has(f"forgets {state} after 30 s"):
            self.later(30, lambda: self.jobs.pop(name))
        if not self.has(f"{command} leaves the nodes"):
            self.account(before, +1)
            self.account(job, -1)

    def account(self, job, sign):
        tasks = job.get("TASKLIST", "").split(":") if job["STATE"] == "Running" else ()
        for name in self.nodes.keys() & tasks:
            node = self.nodes[name]
            node["APROC"] += sign * tasks.count(name)
            node["STATE"] = {0: "Busy", 4: "Idle"}.get(node["APROC"], "Running")
            if not self.has("nodes keep update time"):
                node["UPDATETIME"] = self.now()
            self.push("NODES", name, node)

    def push(self, kind, name, record):
        if self.can_push:
            self.pushes.append(f"CMD=UPDATE{kind} ARG={listing({name: record})}".encode())

    def query(self, table, since, ids):
        view = "by id" if ids != ["ALL"] else "by time" if since else "in full"
        ids = ids[:1] if self.has("first id only") else ids
        since = 0 if self.has("ignores the time") else since + self.has("time is off by one")
        found = {}
        for name, record in table.items():
            if record["UPDATETIME"] > since and (view != "by id" or name in ids):
                if not self.has(f"omits {record['STATE']} {view}"):
                    found[name] = record
                if self.has(f"stale {view}") and table is self.jobs:
                    found[name] = record | {"STATE": "Idle"}
                if self.has("partial records") and since > 1:
                    found[name] = {k: v for k, v in record.items() if k not in ("UNAME", "CPROC")}
        return found


def listing(records):
    written = (
        f"{name}:" + "".join(f"{field}={value};" for field, value in fields.items())
        for name, fields in records.items()
    )
    return f"{len(records)}#" + "#".join(written)


def check(toy, jobs=NAMED, **options):
    """Run the checks on it, and return the report and the virtual seconds that they took."""

    async def run():
        findings = Findings()
        await Run(toy, Options(jobs=jobs, **options), findings).check()
        return findings.report(toy.name, ""), trio.current_time()

    return trio.run(run, clock=trio.testing.MockClock(autojump_threshold=0))
