"""A small manager that follows the reference, except for the bugs that it is told to have.

It shares no code with the kit's model, and runs in virtual time.
"""

import re
from collections import Counter

import trio
import trio.testing

from wikibridge.conformance.findings import BreachError, Findings
from wikibridge.conformance.options import Options
from wikibridge.conformance.peer import Peer, read_reply
from wikibridge.conformance.redials import PAUSES
from wikibridge.conformance.suite import Run

EPOCH = 1_800_000_000
STARTED = ("Running", "Suspended")
TRANSITIONS = {
    "STARTJOB": (("Idle",), "Running"),
    "CANCELJOB": (("Idle", "Hold", *STARTED), "Removed"),
    "SUSPENDJOB": (("Running",), "Suspended"),
    "RESUMEJOB": (("Suspended",), "Running"),
    "REQUEUEJOB": (STARTED, "Idle"),
    "MODIFYJOB": (("Idle", "Running"), None),
}
NAMED = ("1", "2", "3", "4")
EVERY_KIND = {"jobs": (*NAMED, "5"), "short_jobs": ("6", "7"), "failing_jobs": ("8",)}


class Toy(Peer):
    """Jobs 1 to 8 are for the kit: 5 is held, the last three run for 5 s, and 8 then fails.

    Of the others, 10 waits, 11 runs, and 12 ends after 7 s.
    """

    def __init__(self, *bugs, inbound=False, lag=0, skew=0, redial=0):
        super().__init__("toy", 9)
        self.bugs, self.can_push, self.lag, self.skew = bugs, inbound, lag, skew
        self.redial = redial
        self.requests, self.timers, self.nodes, self.jobs = [], [], {}, {}
        self.opened, self.ends, self.left, self.stopped = None, {}, {}, {}

    def open(self):
        self.opened, then = trio.current_time(), self.now() - 100
        self.nodes = {f"n{n}": {"STATE": "Idle", "CPROC": 4, "APROC": 4} for n in range(1, 5)}
        self.nodes["n5"] = {"STATE": "Down", "CPROC": 4, "APROC": 4}
        for name in (*NAMED, *"5678", "10", "11", "12"):
            job = {"STATE": "Idle", "UNAME": "ann", "GNAME": "lab", "TASKS": 2, "WCLIMIT": 600}
            self.jobs[name] = job | {"QUEUETIME": then, "STARTTIME": 0, "COMMENT": "hello"}
        self.jobs["5"]["STATE"] = "Hold"
        if self.has("cancel kills the owner's others"):
            self.jobs["2"]["UNAME"], self.jobs["3"]["UNAME"] = "ben", "cy"
        for job in self.jobs.values() if self.has("whole nodes") else ():
            job["NACCESSPOLICY"] = "SINGLEJOB"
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
        for name in [name for name, end in self.ends.items() if end <= trio.current_time()]:
            self.end(name)
        self.requests.append(payload.decode())
        reply = self.answer(payload.decode()).encode()
        return read_reply(reply, payload, reply, findings or Findings())

    async def ask_in_pieces(self, payload):
        return await self.ask(payload)

    async def reconnect(self):
        await trio.sleep(self.redial)
        self.pause = self.redial
        for name, job in self.jobs.items():
            if name in NAMED and self.has(f"a cut requeues {job['STATE']}"):
                self.carry_out("REQUEUEJOB", name, {})
        self.can_push = not self.has("a cut ends the pushes")

    def end(self, name):
        del self.ends[name]
        status = 3 * (name == "8" and not self.has("failure reads as success"))
        state = "Removed" if status and self.has("failure is Removed") else "Completed"
        fields = {"STARTTIME": 0} if self.has("an end clears the start time") else {}
        stamps = {node: record["UPDATETIME"] for node, record in self.nodes.items()}
        self.move(name, state, "an end", EXITCODE=status, **fields)
        for node, stamp in stamps.items() if self.has("an end keeps its nodes' times") else ():
            self.nodes[node]["UPDATETIME"] = stamp

    def answer(self, request):
        if self.has("splits at escaped spaces"):
            request = request.replace("\\ ", " ")
        quoted = r'"[^"]*"' if self.has("ends at an escaped quote") else r'"(?:\\.|[^"])*"'
        pairs = re.findall(rf"(\w+)=({quoted}|(?:\\.|\S)*)", request)[::-1]
        dropped = '()"' if self.has("keeps backslashes") else r'\\(?!ALL)(.)|"'
        words = {key: re.sub(dropped, r"\1", value) for key, value in pairs}
        command, name = words.get("CMD", ""), words.get("ARG", "")
        if self.has("reads the digits of an id") and re.fullmatch(r"\d+x", name):
            name = name[:-1]
        if command == "CANCELJOB" and not self.has("needs a TYPE"):
            words.setdefault("TYPE", "ADMIN")
        if command == "CANCELJOB" and "TYPE" not in words:
            return "SC=-300 RESPONSE=no TYPE"
        if not words.get("TIMELIMIT", "0").isdigit():
            return "SC=-300 RESPONSE=no number"
        if command in ("GETJOBS", "GETNODES") and re.fullmatch(r"\d+:.+", name):
            since, *ids = name.split(":")
            table = self.jobs if command == "GETJOBS" else self.nodes
            return "SC=0 ARG=" + listing(self.query(table, int(since), ids))
        if command not in TRANSITIONS or self.has(f"no {command}"):
            if self.has(f"{command} kills") and name in self.jobs:
                self.move(name, "Removed")
            if self.has(f"{command} is a stub"):
                return "SC=0 RESPONSE=ok"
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
        tasks = words.get("TASKLIST", self.jobs[name].get("TASKLIST", ""))
        checked = command == "STARTJOB" or (
            command == "RESUMEJOB" and state == "Suspended" and not self.has("resume overcommits")
        )
        if checked and (problem := self.unfit(name, tasks.split(":"))):
            if self.has("a refused start keeps processors"):
                self.account({"STATE": "Running", "TASKLIST": tasks}, -1)
            if self.has("a refused start keeps its task list"):
                self.jobs[name] |= {"TASKLIST": tasks, "UPDATETIME": self.now()}
            if self.has("a refusal moves the update time"):
                self.jobs[name]["UPDATETIME"] = self.now()
            return f"SC={-700 if self.has('every refusal is final') else -913} RESPONSE={problem}"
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
            fills = count == self.nodes[node]["APROC"] and self.jobs[name]["STATE"] == "Idle"
            if fills and self.has("never fills a node"):
                return "full"
            if self.has("whole nodes") and self.nodes[node]["STATE"] != "Idle":
                return "taken"
        return ""

    def carry_out(self, command, name, words):
        old, state, fields = dict(self.jobs[name]), TRANSITIONS[command][1], {}
        state = state or old["STATE"]
        self.set_timer(command, name)
        if command == "SUSPENDJOB":
            self.stopped[name] = self.now()
        if command == "RESUMEJOB":
            earlier = 0 if self.has("forgets earlier suspensions") else old.get("SUSPENDTIME", 0)
            fields = {"SUSPENDTIME": earlier + self.now() - self.stopped.get(name, self.now())}
        elif command == "STARTJOB":
            if self.has("a restart keeps the old nodes"):
                words["TASKLIST"] = self.left.setdefault((name, "nodes"), words["TASKLIST"])
            tasks = words["TASKLIST"].split(":")
            tasks = sorted(set(tasks)) if self.has("drops repeated nodes") else tasks
            tasks = tasks[:1] * len(tasks) if self.has("uses first node") else tasks
            began = old["QUEUETIME"] if self.has("start time is queue time") else self.now()
            fields = {"TASKLIST": ":".join(tasks), "STARTTIME": began}
        elif command == "REQUEUEJOB" and not self.has("requeue keeps task list"):
            fields = {"TASKLIST": "", "STARTTIME": 0, "SUSPENDTIME": 0}
            fields |= {"COMMENT": ""} if self.has("requeue loses the comment") else {}
        elif command == "MODIFYJOB":
            minute = 1 if self.has("limit in seconds") else 60
            fields = {"WCLIMIT": int(words["TIMELIMIT"]) * minute} if "TIMELIMIT" in words else {}
            fields |= (
                {"ACCOUNT": re.sub(r"[#;:\\]", r"\\\g<0>", words["BANK"])}
                if "BANK" in words
                else {}
            )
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
                if command == "CANCELJOB" and self.has("cancel kills the owner's others"):
                    nodes = [{*each.get("TASKLIST", "").split(":")} for each in (job, old)]
                    both_run = job["STATE"] == old["STATE"] == "Running"
                    by_prefix = both_run and job["UNAME"] == old["UNAME"] and nodes[0] & nodes[1]
                if by_prefix or (self.has(f"{command} on the named too") and other in NAMED):
                    self.move(other, state, **fields)

    def set_timer(self, command, name):
        if name not in ("6", "7", "8") or self.has(f"{command} leaves the timer"):
            return
        now = trio.current_time()
        if command == "STARTJOB" and self.has("the first run's timer ends the second"):
            self.ends[name] = self.left.setdefault((name, "end"), now + 5)
        elif command in ("STARTJOB", "RESUMEJOB"):
            afresh = (command == "STARTJOB") != self.has(f"{command} mistakes the time left")
            self.ends[name] = now + (5 if afresh else self.left.get(name, 5))
        elif name in self.ends:
            self.left[name] = self.ends.pop(name) - now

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
        if state == "Removed" and self.has("purges by queue time"):
            self.later(job["QUEUETIME"] + 300 - self.now(), lambda: self.jobs.pop(name))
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
        if self.has("ids are prefixes") and view == "by id":
            ids = [name for name in table if name.startswith(tuple(ids))]
        for name, record in table.items():
            if record["UPDATETIME"] > since and (view != "by id" or name in ids):
                if not self.has(f"omits {record['STATE']} {view}"):
                    found[name] = record
                if self.has(f"omits {record['STATE']} but by id") and view != "by id":
                    del found[name]
                if self.has(f"stale {view}") and table is self.jobs:
                    found[name] = record | {"STATE": "Idle"}
                if self.has(f"no comments {view}"):
                    found[name] = {k: v for k, v in record.items() if k != "COMMENT"}
                if self.has("stamps as it writes"):
                    found[name] = record | {"UPDATETIME": self.now()}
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
    """Run the checks on it, and return the report and the virtual seconds that they took.

    If it pauses before it dials again, the time for the ends of its connection passes too.
    """

    async def run():
        findings = Findings()
        await (checks := Run(toy, Options(jobs=jobs, **options), findings)).check()
        if toy.redial:
            await trio.sleep(PAUSES * toy.redial)
            try:
                await checks.check_memory()
            except BreachError as breach:
                findings.note(breach)
        return findings.report(toy.name, ""), trio.current_time()

    return trio.run(run, clock=trio.testing.MockClock(autojump_threshold=0))
