"""Blocks that go through a Globus gatekeeper, with `globusrun` and the user's proxy.

The site shares no files with us. Each block has a private folder in the user's home there, into
which its ticket and script are staged. The site's fork job manager makes that folder, reads the log
in it, and removes it. A block is known by its job contact, which is kept in `<name>.contact`.
"""

import re
import shlex

from wikibridge.adapters.pilot.providers import Provider, Shape


class Gram(Provider):
    def submit(self, block: Shape) -> str:
        resource, description = map(shlex.quote, (self.site.gatekeeper, self.description(block)))
        # Staged files are readable by all, so their folder must be closed first.
        prepare = self._at_site(f"mkdir -m 700 {_folder(block.name)}")
        return f"{prepare}\nglobusrun -q -s -b -r {resource} {description} >{block.name}.contact"

    def description(self, block: Shape) -> str:
        """Return the block's RSL."""
        site, name = self.site, block.name
        folder = f'$(HOME)#"/{_folder(name)}"'
        # The file server runs inside globusrun, so this is the work folder.
        staged = (
            f'($(GLOBUSRUN_GASS_URL)#"/proc/self/cwd/{name}.{kind}" {folder}#"/{name}.{kind}")'
            for kind in ("ticket", "sh")
        )
        relations = {
            "executable": "/bin/sh",
            "arguments": f"./{name}.sh",
            "stdout": "log",
            "stderr": "log",
            "jobtype": "single",
            "max_wall_time": block.seconds // 60 + 1,
            "queue": site.queue,
            "project": site.account,
        }
        extra = ""
        if "condor" in self._contact()[1]:
            commands = {
                "request_cpus": site.jobs_per_node,
                "request_memory": site.memory,
                "request_gpus": site.gpus,
                "requirements": site.requirements,
            }
            pairs = "".join(f"({key} {_quoted(it)})" for key, it in commands.items() if it)
            extra = f"(condorsubmit={pairs})"
        else:
            relations |= {"count": site.jobs_per_node, "host_count": 1, "max_memory": site.memory}
        plain = "".join(f"({key}={_quoted(it)})" for key, it in relations.items() if it)
        return f"&(directory={folder})(file_stage_in={''.join(staged)}){plain}{extra}{site.options}"

    def cancel(self, name: str) -> str:
        return f'globusrun -kill "$(cat {name}.contact)"'

    def listing(self, names: list[str]) -> str:
        # A job manager that cannot be reached is reported as DONE, so the site must answer too.
        return f"""for name in {" ".join(names)}; do
            [ -s "$name.contact" ] || continue
            state=$(globusrun -status "$(cat "$name.contact")")
            case $state in
                DONE* | FAILED*) globusrun -a -r {shlex.quote(self.site.gatekeeper)} >&2 ;;
                *) echo "$name" ;;
            esac
        done"""

    def log(self, name: str) -> str:
        return self._at_site(f"cat {_folder(name)}/log 2>/dev/null")

    def clean(self, name: str) -> str:
        remove = self._at_site(f"rm -rf {_folder(name)}")
        return f"{remove} || [ ! -s {name}.contact ]\n{super().clean(name)}"

    def _at_site(self, command: str) -> str:
        """Run a short command in the user's home at the site, and print its output."""
        host, _, subject = self._contact()
        job = f"&(executable=/bin/sh)(arguments=-c {_quoted(command)})"
        return shlex.join(["globusrun", "-o", "-r", f"{host}/jobmanager-fork{subject}", job])

    def _contact(self) -> tuple[str, str, str]:
        """Split HOST[:PORT][/SERVICE][:SUBJECT], leaving the subject its colon."""
        found = re.fullmatch(r"(\[.*?\]|[^/:]*)(:\d+)?(/[^:]*)?(.*)", self.site.gatekeeper)
        assert found, "the last group takes any rest"
        return found[1] + (found[2] or ""), found[3] or "", found[4]


def _folder(name: str) -> str:
    return f".wikibridge-{name}"


def _quoted(value: object) -> str:
    return '"{}"'.format(str(value).replace('"', '""'))
