"""Job records, to and from the model."""

from itertools import starmap
from typing import Any

from wikibridge.model import Job, Placement, Share
from wikibridge.protocol import records, shapes
from wikibridge.protocol.errors import RecordError, RemoteProtocolError
from wikibridge.protocol.extensions import apply_extensions, has_extensions
from wikibridge.protocol.fields import JOB_FIELDS, Numbering, Place
from wikibridge.protocol.hosts import parse_task_list
from wikibridge.protocol.values import needs_shares

_DEFAULTS = Job("")
_REQUIRED = tuple(
    JOB_FIELDS[name] for name in ("WCLIMIT", "QUEUETIME", "STARTTIME", "UNAME", "GNAME")
)
_OPTIONAL = tuple(
    field
    for field in JOB_FIELDS
    if field.place is Place.RECORD and field not in _REQUIRED and field.name != "STATE"
)
_RECORD, _REQUEST, _INDIRECT, _EXTRA = Place.RECORD, Place.REQUEST, Place.INDIRECT, Place.EXTRA


def _read_item(item: str) -> records.Item:
    return records.read_item(item, JOB_FIELDS)


_read_cached_item = records.ItemCache(JOB_FIELDS, 16384).__getitem__


def parse_job(record: bytes, numbering: Numbering = "maui") -> Job:
    """Read a whole record. Raises RecordError."""
    name, items = records.split_record(record)
    if numbering != "maui":
        items = records.name_items(items, JOB_FIELDS, numbering)
    try:
        return _read_job(name, items, len(record) <= records.CACHED_RECORD_SIZE)
    except (ValueError, RemoteProtocolError) as error:
        raise RecordError(str(error), name) from None


def _read_job(name: str, items: list[str], cached: bool) -> Job:
    values: dict[str, Any] = {}
    indirect: dict[str, Any] = {}
    shape, extra = [], []
    for place, key, value in map(_read_cached_item if cached else _read_item, items):
        if place is _RECORD:
            values[key] = value
        elif place is _REQUEST:
            shape.append((key, value))
            if key in shapes.HOST_FIELDS:
                cached = False
        elif place is _INDIRECT:
            indirect[key] = value
            if key == "COMMENT":
                extra.append((key, value))
        elif place is _EXTRA:
            extra.append((key, value))
    if "state" not in values:
        raise ValueError("it has no STATE")
    requests = (shapes.read_cached_requests if cached else shapes.read_requests)(tuple(shape))
    if indirect:
        _read_indirect(indirect, values, len(requests))
    job = Job(name, requests=requests, extra=tuple(extra), **values)
    return apply_extensions(job, indirect["COMMENT"]) if "COMMENT" in indirect else job


def _read_indirect(fields: dict[str, Any], values: dict[str, Any], requests: int) -> None:
    if classes := fields.get("RCLASS"):
        values["job_class"], values["class_slots"] = classes[0]
    if "SHARES" in fields:
        if any(share.request >= requests for share in fields["SHARES"]):
            raise ValueError("its SHARES name a request that it does not have")
        values["placement"] = fields["SHARES"]
    elif "TASKLIST" in fields:
        values["placement"] = read_placement(fields["TASKLIST"])
    if "NAME" in fields:
        values.setdefault("name", fields["NAME"])
    if (names := fields.get("RESACCESS")) and "FREE" not in names:
        values.setdefault("reservation", names[0])


def read_placement(task_list: str) -> Placement:
    return tuple(starmap(Share, parse_task_list(task_list)))


def format_job(job: Job, updated: int = 0) -> bytes:
    """Write a record that `parse_job` reads as the same job, and that Maui can read."""
    items = [f"STATE={job.state}", f"UPDATETIME={updated}"]
    items += [records.write_item(field, getattr(job, field.attribute)) for field in _REQUIRED]
    items += shapes.write_requests(job.requests)
    items += [records.write_item(JOB_FIELDS[name], value) for name, value in _indirect(job).items()]
    for field in _OPTIONAL:
        value = getattr(job, field.attribute)
        if value != getattr(_DEFAULTS, field.attribute):
            items.append(records.write_item(field, value))
    for name, text in job.extra:
        if name == "COMMENT" and text and not has_extensions(text):
            items.append(records.write_item(JOB_FIELDS[name], text))
        else:
            items.append(records.write_extra(name, text, JOB_FIELDS))
    return records.join_record(job.id, items)


def _indirect(job: Job) -> dict[str, object]:
    fields: dict[str, object] = {}
    if job.job_class:
        fields["RCLASS"] = ((job.job_class, job.class_slots),)
    if job.placement:
        fields["TASKLIST"] = [(share.node, share.tasks) for share in job.placement]
        if needs_shares(job.placement):
            fields["SHARES"] = job.placement
    if job.reservation:
        fields["RESACCESS"] = (job.reservation,)
    return fields
