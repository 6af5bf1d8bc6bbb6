"""docs/protocol.md says what the code does."""

import hmac
import re
import subprocess
import sys
from pathlib import Path

import pytest

from wikibridge.protocol import limits
from wikibridge.protocol.fields import JOB_FIELDS, NODE_FIELDS, Place

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "protocol.md").read_text(encoding="utf-8")


def table_under(heading):
    section = PAGE.partition(f"# {heading}\n")[2].partition("\n#")[0]
    rows = [line for line in section.splitlines() if line.startswith("| `")]
    return [[cell.strip().replace("`", "") for cell in row.split("|")[1:-1]] for row in rows]


@pytest.mark.parametrize("table", [NODE_FIELDS, JOB_FIELDS], ids=lambda table: table.kind)
def test_the_field_tables(table):
    rows = table_under(f"{table.kind.title()} fields")
    for (names, spec, maui, kind, meaning), field in zip(rows, table, strict=True):
        assert names.split(", ") == [field.name, *field.aliases]
        assert (int(spec or 0), int(maui or 0), kind) == (field.spec, field.maui, field.format.name)
        assert (meaning == "Kept") == (field.place is Place.EXTRA)
        assert meaning.startswith("†") == (field.place is Place.REQUEST)


def test_the_example_of_a_proof():
    message = f"manager:lab:{'1' * 32}:{'2' * 32}".encode()
    assert hmac.new(b"0123456789abcdef", message, "sha256").hexdigest() in PAGE


def test_the_limits():
    rows = table_under("Limits")
    assert len(rows) >= 10
    for name, value, _ in rows:
        assert value == f"{getattr(limits, name):,}"


def test_the_examples_run_without_the_daemons_libraries():
    page = (DOCS / "protocol-library.md").read_text(encoding="utf-8")
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    check = "import sys; assert not {'trio', 'numpy', 'structlog'} & set(sys.modules)"
    assert len(examples) == 2
    subprocess.run([sys.executable, "-c", "\n".join([*examples, check])], check=True)
