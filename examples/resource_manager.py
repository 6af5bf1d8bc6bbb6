"""A resource manager for one machine, in the standard library alone.

Usage: WIKIBRIDGE_KEY=... python resource_manager.py PORT 'shell command'...
"""

import getpass
import hmac
import os
import re
import secrets
import select
import signal
import socket
import subprocess
import sys
import time

if len(sys.argv) < 2 or "WIKIBRIDGE_KEY" not in os.environ:
    sys.exit(__doc__)
NAME, NODE, PROCS = "example", "box", 2
KEY = os.environ.pop("WIKIBRIDGE_KEY").encode()
jobs, processes = {}, {}
node = {"UPDATETIME": int(time.time()), "STATE": "Idle", "CPROC": PROCS}


def send(link, text):
    link.sendall(b"%08d\n%s" % (len(text.encode()), text.encode()))


def read(link, size):
    data = b""
    while len(data) < size:
        if not (piece := link.recv(size - len(data))):
            raise ConnectionError("the scheduler hung up")
        data += piece
    return data


def receive(link):
    if not re.fullmatch(rb"[0-9]{8}\n", header := read(link, 9)):
        raise ConnectionError("the scheduler sent a bad header")
    return read(link, int(header)).decode(errors="replace")


def register(link):
    theirs, ours = receive(link).partition("NONCE=")[2], secrets.token_hex(16)

    def proof(role):
        return hmac.new(KEY, f"{role}:{NAME}:{theirs}:{ours}".encode(), "sha256").hexdigest()

    send(link, f"CMD=REGISTER ARG={NAME} NONCE={ours} PROOF={proof('manager')}")
    if not hmac.compare_digest(receive(link).encode(), f"SC=0 PROOF={proof('scheduler')}".encode()):
        raise ConnectionError("the scheduler has another key, or does not know this name")


def listing(table, query="0:ALL"):
    since, *ids = query.split(":")
    records = [
        f"{name}:" + "".join(f"{field}={escape(value)};" for field, value in fields.items())
        for name, fields in table.items()
        if fields["UPDATETIME"] > int(since) and (ids == ["ALL"] or name in ids)
    ]
    return f"ARG={len(records)}#" + "#".join(records)


def escape(value):
    return re.sub(r"[#;:\\]", r"\\\g<0>", str(value))


def update(job, **fields):
    jobs.setdefault(job, {}).update(fields, UPDATETIME=int(time.time()))
    if node["STATE"] != (state := "Running" if processes else "Idle"):
        node.update(STATE=state, UPDATETIME=int(time.time()))


def answer(request):
    pairs = re.findall(r"\b(\w+)=((?:\\.|\S)*)", request)
    words = {name: re.sub(r"\\(?!ALL)(.)", r"\1", value) for name, value in pairs}
    command, job, now = words.get("CMD"), words.get("ARG", ""), int(time.time())
    state = jobs.get(job, {}).get("STATE")
    if command in ("GETNODES", "GETJOBS") and re.fullmatch("[0-9]{1,12}:.+", job):
        return "SC=0 " + listing(jobs if command == "GETJOBS" else {NODE: node}, job)
    if command == "STARTJOB" and state == "Idle" and words.get("TASKLIST") == NODE:
        if len(processes) == PROCS:
            return "SC=-913 RESPONSE=no processor is free"
        processes[job] = subprocess.Popen(jobs[job]["EXEC"], shell=True, start_new_session=True)
        update(job, STATE="Running", STARTTIME=now, TASKLIST=NODE)
    elif command == "CANCELJOB" and state in ("Idle", "Running"):
        if job in processes:
            os.killpg(processes.pop(job).pid, signal.SIGKILL)
        update(job, STATE="Removed", COMPLETETIME=now)
    elif command in ("GETNODES", "GETJOBS", "STARTJOB", "CANCELJOB"):
        return f"SC=-700 RESPONSE=cannot {command} {job}"
    else:
        return "SC=-810 RESPONSE=unsupported command"
    return "SC=0 RESPONSE=done"


def serve(link):
    while True:
        if select.select([link], [], [], 0.1)[0]:
            send(link, answer(receive(link)))
        for job in [job for job, process in processes.items() if process.poll() is not None]:
            status = processes.pop(job).returncode
            update(job, STATE="Completed", COMPLETETIME=int(time.time()), EXITCODE=status)
            send(link, "CMD=UPDATEJOBS " + listing(jobs, f"0:{job}"))


for number, command in enumerate(sys.argv[2:], 1):
    update(str(number), STATE="Idle", UNAME=getpass.getuser(), GNAME="users", EXEC=command)
    update(str(number), TASKS=1, WCLIMIT=3600, QUEUETIME=int(time.time()), STARTTIME=0)
while True:
    try:
        with socket.create_connection(("127.0.0.1", sys.argv[1]), timeout=10) as link:
            register(link)
            serve(link)
    except OSError as error:
        print(error, file=sys.stderr)
        time.sleep(1)
