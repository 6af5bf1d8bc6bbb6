import csv
import json

import pytest

from wikibridge.cli.main import main


class Simulator:
    """Runs the command in a folder of its own."""

    def __init__(self, folder, capsys):
        self.folder, self._capsys = folder, capsys

    def write(self, name, *lines):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text("\n".join(lines) + "\n", encoding="utf-8")
        return path

    def text(self, *words):
        status = main(["simulate", *map(str, words)])
        output = self._capsys.readouterr()
        assert (status, output.err) == (0, "")
        return output.out

    def json(self, *words):
        return json.loads(self.text(*words, "--json"))

    def rows(self, *words):
        self.text(*words, "--csv", "jobs.csv")
        with (self.folder / "jobs.csv").open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))

    def waits(self, *words):
        return [int(row["wait_s"]) if row["wait_s"] else None for row in self.rows(*words)]

    def error(self, *words):
        assert main(["simulate", *map(str, words)]) == 1
        return self._capsys.readouterr().err


@pytest.fixture
def simulator(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Simulator(tmp_path, capsys)
