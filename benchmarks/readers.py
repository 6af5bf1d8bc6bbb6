"""What each of the simulator's readers costs for a record, on small and large input."""

import json
import tempfile
import time
from pathlib import Path

from tests.support.traces import maui_job, swf
from wikibridge.simulator.readers.files import add_traces
from wikibridge.simulator.workload import Workload

DATA = Path(__file__).parents[1] / "tests" / "data" / "accounting"
SIZES = (2000, 20_000)


def table(name, header_lines):
    """A recorded table's first job, under many ids."""

    def text(count):
        lines = (DATA / name).read_text().splitlines()
        header, first = lines[:header_lines], lines[header_lines]
        # In fixed widths, the id's digits take the place of blanks.
        rest = first[6:] if header_lines > 1 else first[first.index("|") :]
        return "\n".join([*header, *(f"{number:<6}{rest}" for number in range(count))])

    return text


def sacct_json(count):
    first = json.loads((DATA / "sacct-25.11.json").read_text())["jobs"][0]
    return json.dumps({"jobs": [first | {"job_id": number} for number in range(count)]})


def pbs(count):
    lines = (DATA / "openpbs.log").read_text().splitlines()
    moment, _, _, rest = next(line for line in lines if ";E;" in line).split(";", 3)
    return "\n".join(f"{moment};E;{number}.head;{rest}" for number in range(count))


FORMATS = {
    "sacct -P": table("sacct-25.11.txt", 1),
    "sacct, fixed widths": table("sacct-22.05-fixed.txt", 2),
    "sacct --json": sacct_json,
    "PBS accounting": pbs,
    "SWF": lambda count: swf(8, [(number, 100, 1) for number in range(count)]),
    "Maui trace": lambda count: "\n".join(maui_job(number) for number in range(count)),
}


def readers(args):
    for name, text in FORMATS.items():
        for count in SIZES:
            with tempfile.NamedTemporaryFile("w") as file:
                print(text(count), file=file, flush=True)
                workload, began = Workload(name), time.process_time()
                add_traces(workload, [Path(file.name)], frozenset())
                workload.finish()
                taken = time.process_time() - began
            assert len(workload.jobs) == count, workload.counts
            yield f"{name}, {count:,} jobs", f"{1e6 * taken / count:.0f} µs a job"
