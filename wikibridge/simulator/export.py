"""Every job as CSV."""

import csv
from typing import TextIO

from wikibridge.simulator.study import COLUMNS, Study
from wikibridge.text import printable


def write_csv(file: TextIO, study: Study) -> None:
    writer = csv.writer(file)
    writer.writerow(COLUMNS)
    for row in study.values():
        writer.writerow([_text(cell) if cell and isinstance(cell, str) else cell for cell in row])


def _text(text: str) -> str:
    """Keep a spreadsheet from running a name as a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
