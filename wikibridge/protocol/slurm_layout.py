"""Telling Slurm's fields from users' text within one job record.

Neither the first nor the last of a repeated field is always Slurm's, so each plugin's record is
read by its fixed order: from the left as far as that is certain, and then from the right.
"""

import re
from typing import TypeAlias

Fields: TypeAlias = dict[str, str]

_N = "[0-9]{1,10}"


def _field(name: str, value: str = _N) -> str:
    return f"(?:{name}=(?P<{name}>{value});)"


def _bare(name: str) -> str:
    return _field(name, "[^;]*+") + "?"


def _quoted(name: str) -> str:
    return f'(?:{name}="(?P<{name}>[^"]*+)";)'


_START = re.compile(rf"(?P<id>{_N}):STATE=(?P<STATE>\w++);{_field('EXITCODE')}?", re.ASCII)
_SIZE = f"{_field('UPDATETIME')}{_field('WCLIMIT')}{_field('TASKS')}{_field('NODES')}?"
_TIMES = f"{_field('DPROCS')}{_field('QUEUETIME')}{_field('STARTTIME')}"
_BOUNDS = f"{_field('RMEM')}{_field('RDISK')}"
_ENDING = f"{_field('COMPLETETIME')}?{_field('SUSPENDTIME')}?"

_WIKI_HEAD = re.compile(
    f"{_bare('HOSTLIST')}{_field('STARTDATE')}?{_bare('TASKLIST')}{_bare('RFEATURES')}"
    f"{_quoted('REJMESSAGE')}?"
)
_WIKI_RUN = re.compile(
    f"(?<=;){_SIZE}{_field('TASKPERNODE')}?{_TIMES}{_field('PARTITIONMASK', '[^;]*+')}"
    f"{_field('DMEM')}?{_BOUNDS}{_ENDING}"
)
_WIKI2_HEAD = re.compile(
    f"{_bare('RFEATURES')}{_bare('HOSTLIST')}{_bare('EXCLUDE_HOSTLIST')}{_field('STARTDATE')}?"
    f"{_field('MAXNODES')}?{_bare('TASKLIST')}{_quoted('REJMESSAGE')}?{_quoted('IWD')}?"
    f"{_bare('FLAGS')}{_quoted('GRES')}?{_quoted('SUBMITHOST')}?{_quoted('WCKEY')}*"
    f'{_SIZE}{_TIMES}{_quoted("RCLASS")}{_BOUNDS}COMMENT="'
)
_WIKI2_ENDING = re.compile(f'";{_ENDING}')
_WIKI2_NAME = re.compile(r'NAME="([^"]*+)";\Z')
_OWNER = re.compile(r';UNAME=([^;"]++);GNAME=([^;"]++);\Z')
_WIKI_FIELD = re.compile(r";(?=(?:QOS|RCLASS|COMMENT)=)")


def _groups(found: re.Match[str]) -> Fields:
    return {name: text for name, text in found.groupdict().items() if text is not None}


def read_start(record: str) -> tuple[Fields, str]:
    """The id, state and owner, which no text can disturb, and what lies between them."""
    start = _START.match(record)
    if start is None:
        return {}, record
    fields, end = _groups(start), len(record)
    if owner := _OWNER.search(record, start.end() - 1):
        fields["UNAME"], fields["GNAME"] = owner.groups()
        end = owner.start() + 1
    return fields, record[start.end() : end]


def begins_as_wiki2(middle: str) -> bool:
    """Only fields that come before any user's text are trusted to tell."""
    head = _WIKI2_HEAD.match(middle)
    if head is None or (head["TASKLIST"] or "").startswith(":"):
        return False
    return head["IWD"] is None or bool(head["MAXNODES"] or head["TASKLIST"])


def begins_as_wiki(middle: str) -> bool:
    return bool(_find_wiki_runs(";" + middle)[1])


def _find_wiki_runs(text: str) -> tuple[re.Match[str], list[re.Match[str]]]:
    head = _WIKI_HEAD.match(text, 1)
    assert head is not None  # Each of its fields is optional.
    if text.startswith("IWD=", head.end()):
        return head, [*_WIKI_RUN.finditer(text, head.end())]
    run = _WIKI_RUN.match(text, head.end())
    return head, [run] if run else []


def read_wiki(middle: str) -> list[Fields]:
    """Every way of reading the middle of a sched/wiki record. More than one is ambiguous.

    The raw directory comes before the run of fields from UPDATETIME to RDISK, and the raw
    account and comment after it, so a copy of that run in any of them looks like the real one.
    """
    text = ";" + middle
    head, runs = _find_wiki_runs(text)
    readings = [_groups(head) | _groups(run) for run in runs]
    if len(runs) == 1:
        if runs[0].start() > head.end():
            readings[0]["IWD"] = text[head.end() + len("IWD=") : runs[0].start() - 1]
        readings[0] |= _read_wiki_text(text[runs[0].end() : -1])
    return readings


def _read_wiki_text(text: str) -> Fields:
    """Slurm puts an account in lower case, so that cannot hold the name of a field."""
    before, found, comment = (";" + text).partition(";COMMENT=")
    fields = {"COMMENT": comment} if found else {}
    for item in _WIKI_FIELD.split(before.removeprefix(";")):
        name, _, value = item.partition("=")
        if name in ("ACCOUNT", "QOS"):
            fields[name] = value
    return fields


def read_wiki2(middle: str, state: str) -> Fields | None:
    """The fields in the middle of a sched/wiki2 record, or None if it is not one."""
    head = _WIKI2_HEAD.match(middle)
    if head is None:
        return None
    # The name holds no quote, so the last quote but one opens it.
    name_at = middle.rfind('"', 0, len(middle) - 2) - len("NAME=")
    name = _WIKI2_NAME.match(middle, name_at) if name_at > head.end() else None
    if name is None:
        return None
    fields = _groups(head) | {"NAME": name[1]}
    rest = middle[head.end() : name_at]
    # An account is in lower case, so the last ACCOUNT is never a part of it.
    before, found, account = rest.rpartition(';ACCOUNT="')
    if found and account.endswith('";'):
        shorter = _read_wiki2_ending(before + ";", fields, state)
        if shorter is not None:
            return shorter | {"ACCOUNT": account[:-2]}
    return _read_wiki2_ending(rest, fields, state)


def _read_wiki2_ending(text: str, fields: Fields, state: str) -> Fields | None:
    """Split the comment from the times after it, which only a job in the right state has."""
    ending = _WIKI2_ENDING.fullmatch(text, max(text.rfind('"'), 0))
    if ending is None:
        return None
    finished = "NODES" not in fields
    if bool(ending["COMPLETETIME"]) > finished or (ending["SUSPENDTIME"] and state != "Suspended"):
        return None
    return fields | _groups(ending) | {"COMMENT": text[: ending.start()]}
