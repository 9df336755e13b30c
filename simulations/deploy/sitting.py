"""What the server asks of the sites besides training: attendance, their data's form, and scores."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from flwr.app import ConfigRecord, Message, MessageType, RecordDict

from fl_robust import InputError, wire
from fl_robust.layout import Parts
from simulations.data.names import some
from simulations.data.preprocessing import Preprocessing
from simulations.deploy import survey
from simulations.deploy.briefing import PREPARE, SURVEY
from simulations.deploy.grid import SiteGrid
from simulations.experiment.plan import Plan
from simulations.storage.run_folder import INCIDENTS
from simulations.training.evaluation import Scores
from strategies.incidents import Report
from strategies.metrics import aggregate_metrics
from strategies.screen import attribute

_MOST_DESCRIPTION = 10**6
"""Characters. What the sites say of their data comes back to them with each request."""


@dataclass(frozen=True)
class Patience:
    """Seconds that the server waits."""

    timeout: float = 120.0
    """For a round's replies."""
    wait: float = 600.0
    """For sites to connect, and for each to read its data."""


@dataclass
class Sitting:
    """The server's dealings with the sites, while one command runs."""

    grid: SiteGrid
    patience: Patience
    say: Callable[[str], None]
    check: Callable[[], None] = lambda: None
    """Raises if waiting has become pointless."""
    on_unscored: Report = lambda *fault: None
    """Is told of each site whose scores are missing or left out."""
    _scored: bool = False

    def gather(self, wanted: int, needed: int) -> None:
        """Wait until `wanted` sites are connected. When time is up, `needed` will do."""
        start, told = time.monotonic(), False
        while len(online := self.grid.online()) < wanted:
            self.check()
            away = some([name for i, name in enumerate(self.grid.names) if i not in online])
            waited = time.monotonic() - start
            if waited > self.patience.wait:
                if len(online) >= needed:
                    return
                raise TimeoutError(
                    f"After {self.patience.wait:g} s these sites are not connected: {away}. "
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
        for place, content in contents.items():
            try:
                text = str(content[SURVEY]["json"])
                if len(text) > _MOST_DESCRIPTION:
                    raise ValueError
                reports[self.grid.names[place]] = Preprocessing.model_validate_json(text)
            except (KeyError, ValueError):
                faults[place] = "Its description of its data is unreadable, or over 1 MB."
        self._judge(faults, spare=0)
        briefing = self.grid.briefing
        merged, notes = survey.merge(reports, briefing.roster.f, briefing.keys["distinct"])
        for note in notes:
            self.say(note)
        return merged

    def prepare(self, spare: int) -> dict[int, int]:
        """Have all sites but `spare` read their data. Return how many rows each claims."""
        contents, faults = self._ask_all(PREPARE)
        self._judge(faults, spare)
        rows: dict[int, Any] = {}
        for place, content in contents.items():
            with contextlib.suppress(KeyError):
                rows[place] = content[wire.METRICS]["rows"]
        return {place: count for place, count in rows.items() if type(count) is int and count > 0}

    def scores(self, plan: Plan, model: Parts, *, final: bool) -> Scores:
        """Return each score on the sites' own rows, averaged without its f lowest and highest.

        A run neither begins nor ends with too few sites that can score its model.
        """
        arrays, config = wire.write(plan.layout, model), ConfigRecord({"final": final})
        content = RecordDict({wire.ARRAYS: arrays, wire.CONFIG: config})
        sites, timeout = len(self.grid.names), self.patience.timeout
        contents = self._ask(MessageType.EVALUATE, content, timeout, self.on_unscored)
        f = max(0, plan.roster.f - plan.roster.attackers)  # a drill's attackers give no scores
        if (final or not self._scored) and len(contents) < min(f + 1, sites):
            raise ConnectionError(
                f"Only {len(contents)} of the {sites} sites could score the model. See "
                f"{INCIDENTS} in the run's folder, and what their nodes have printed."
            )
        self._scored = True
        found: Any = aggregate_metrics(
            contents, f=f, size_key="", callback=None, report=self.on_unscored
        )
        names = ["train_loss", "test_loss", "test_accuracy"]
        names.append("worst_class_accuracy" if plan.data.classes else "test_rmse")
        names += ["test_metric"] if plan.experiment.metric else []
        return {name: (found or {}).get(name) for name in names}

    def _ask_all(self, kind: str) -> tuple[dict[int, RecordDict], dict[int, str]]:
        faults: dict[int, str] = {}
        contents = self._ask(
            kind,
            RecordDict(),
            self.patience.wait,
            lambda place, _, why: faults.update({place: why}),
        )
        return contents, faults

    def _ask(
        self, kind: str, content: RecordDict, timeout: float, report: Report
    ) -> dict[int, RecordDict]:
        requests = {place: Message(content, place, kind) for place in range(len(self.grid.names))}
        replies = self.grid.send_and_receive(requests.values(), timeout=timeout)
        return attribute(requests, replies, report)

    def _judge(self, faults: dict[int, str], spare: int) -> None:
        lines = [f"{self.grid.names[place]} is not ready. {faults[place]}" for place in faults]
        if len(lines) > spare:
            raise InputError("\n".join([*lines, "Put that right, or choose others with --site."]))
        for line in lines:
            self.say(line)
