"""What the server asks of the sites besides training: to describe and load data, and to score."""

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from flwr.app import ConfigRecord, MessageType, RecordDict

from fl_robust import InputError, wire
from fl_robust.layout import Parts
from simulations.data.names import some
from simulations.data.preprocessing import Preprocessing
from simulations.deploy import survey
from simulations.deploy.grid import SiteGrid
from simulations.deploy.processes import Program
from simulations.deploy.run_config import PREPARE, SURVEY
from simulations.experiment.plan import Plan
from simulations.storage.metrics import Scores
from simulations.storage.run_folder import INCIDENTS
from simulations.training.evaluation import Evaluator
from strategies.incidents import Report, ignore
from strategies.metrics import aggregate_metrics
from strategies.protocol import Requests
from strategies.screen import received, records_in

_MAX_DESCRIPTION = 10**6
"""The limit in characters on a site's description, since the merged one is in every request."""


@dataclass(frozen=True)
class Timeouts:
    """Seconds that the server waits."""

    replies: float = 120.0
    """For a round's replies."""
    sites: float = 600.0
    """For sites to connect, and for each to read its data."""


@dataclass
class SiteQueries:
    """The server's questions to the sites, while one command runs."""

    grid: SiteGrid
    timeouts: Timeouts
    say: Callable[[str], None]
    programs: Sequence[Program]
    """The servers and nodes that this process started. If one has ended, waiting is pointless."""

    def wait_for(self, wanted: int, needed: int) -> None:
        """Wait until `wanted` sites are connected. When time is up, `needed` will do."""
        start, told = time.monotonic(), False
        while len(online := self.grid.online()) < wanted:
            for program in self.programs:
                program.check()
            away = some([name for i, name in enumerate(self.grid.names) if i not in online])
            waited = time.monotonic() - start
            if waited > self.timeouts.sites:
                if len(online) >= needed:
                    return
                raise TimeoutError(
                    f"After {self.timeouts.sites:g} s these sites are not connected: {away}. "
                    "Start their nodes, or raise --wait."
                )
            if waited > 1 and not told:
                self.say(f"Waiting for {away}.")
                told = True
            time.sleep(0.2)

    def survey(self) -> Preprocessing:
        """Have each site describe its data, and return one preprocessing for all."""
        contents, faults = self._ask_all(SURVEY)
        reports = {}
        for client, content in contents.items():
            try:
                text = str(content[SURVEY]["json"])
                if len(text) > _MAX_DESCRIPTION:
                    raise ValueError
                reports[self.grid.names[client]] = Preprocessing.model_validate_json(text)
            except (KeyError, ValueError):
                faults[client] = "Its description of its data is unreadable, or over 1 MB."
        self._check_ready(faults, spare=0)
        run_config = self.grid.run_config
        merged, notes = survey.merge(reports, run_config.roster.f, run_config.keys["distinct"])
        for note in notes:
            self.say(note)
        return merged

    def prepare(self, spare: int) -> dict[int, int]:
        """Have all sites but `spare` read their data. Return how many rows each claims."""
        contents, faults = self._ask_all(PREPARE)
        self._check_ready(faults, spare)
        rows: dict[int, Any] = {}
        for client, content in contents.items():
            with contextlib.suppress(KeyError):
                rows[client] = content[wire.METRICS]["rows"]
        return {client: count for client, count in rows.items() if type(count) is int and count > 0}

    def ask(
        self, kind: str, content: RecordDict, timeout: float, report: Report
    ) -> dict[int, RecordDict]:
        """Return the answer of each site that gives one."""
        requests = Requests(kind, list(range(len(self.grid.names))), content)
        replies = self.grid.send_and_receive(requests, timeout=timeout)
        return records_in(received(requests, replies, report))

    def _ask_all(self, kind: str) -> tuple[dict[int, RecordDict], dict[int, str]]:
        faults: dict[int, str] = {}

        def note(site: int, kind: str, reason: str) -> None:
            faults[site] = reason

        return self.ask(kind, RecordDict(), self.timeouts.sites, note), faults

    def _check_ready(self, faults: dict[int, str], spare: int) -> None:
        lines = [f"{self.grid.names[client]} is not ready. {faults[client]}" for client in faults]
        if len(lines) > spare:
            raise InputError("\n".join([*lines, "Put that right, or choose others with --site."]))
        for line in lines:
            self.say(line)


class SiteScores:
    """Scores a model on the sites' own rows, as the mean of their scores trimmed by f."""

    def __init__(self, sites: SiteQueries, plan: Plan) -> None:
        self._sites, self._plan, self._scored = sites, plan, False
        at_a_site = Evaluator(plan)
        self._names, self.declared = at_a_site.names, at_a_site.declared

    def __call__(self, model: Parts, *, final: bool, report: Report = ignore) -> Scores:
        """Return the scores. The first and the final evaluation fail if too few sites answer."""
        sites, roster = self._sites, self._plan.roster
        arrays, config = wire.write(self._plan.layout, model), ConfigRecord({"final": final})
        content = RecordDict({wire.ARRAYS: arrays, wire.CONFIG: config})
        contents = sites.ask(MessageType.EVALUATE, content, sites.timeouts.replies, report)
        f, count = max(0, roster.f - roster.attackers), len(sites.grid.names)  # colluders give none
        if (final or not self._scored) and len(contents) < min(f + 1, count):
            raise ConnectionError(
                f"Only {len(contents)} of the {count} sites could score the model. See "
                f"{INCIDENTS} in the run's folder, and what their nodes have printed."
            )
        self._scored = True
        found: Any = aggregate_metrics(contents, f=f, size_key="", callback=None, report=report)
        return {name: (found or {}).get(name) for name in self._names}
