"""One experiment on a federation's sites, from its keys to the usual run folder."""

import contextlib
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from fl_robust import ATTACKS, InputError, wire
from fl_robust.errors import unknown
from fl_robust.spec import parse_spec
from simulations import runner
from simulations.config import Experiment
from simulations.data.prepared import blank_data
from simulations.data.preprocessing import Preprocessing, read_preprocessing
from simulations.deploy.briefing import Briefing
from simulations.deploy.federation import ServerFolder, write_private
from simulations.deploy.grid import SiteGrid
from simulations.deploy.runtime import hosted_run
from simulations.deploy.server import Endpoint
from simulations.deploy.sitting import Patience, Sitting
from simulations.experiment import building
from simulations.experiment.plan import Plan
from simulations.experiment.roster import Roster
from simulations.runner import Summary
from simulations.storage import run_folder as names
from simulations.storage.files import csv_text, replacing, write_json, write_text
from simulations.storage.fingerprints import fingerprint
from simulations.storage.run_folder import Checkpoint, RunFolder, folder_name
from simulations.training.adversary import Adversary, Dropouts
from simulations.training.evaluation import Evaluate
from simulations.training.loop import Loop, OnRound, Progress
from strategies.exchange import ExchangeGrid

SEED = "server.seed"

_FUTILE_ROUNDS = 3
"""After so many rounds in a row with too few usable replies, the run stops."""


class Deployment:
    """An experiment for the sites of a running server. This process sees none of their data.

    The sites are the honest clients. The experiment's attackers and dropouts are left out, and its
    f is kept. Only in a `drill` do the attackers join, from within this process.
    """

    def __init__(
        self,
        experiment: Experiment,
        server: ServerFolder,
        out: Path | None = None,
        *,
        sites: Sequence[str] = (),
        drill: str | None = None,
        patience: Patience | None = None,
        say: Callable[[str], None] = print,
    ) -> None:
        self._server, keys = server, server.site_keys()
        for name in sorted(set(sites) - keys.keys()):
            raise unknown("site", name, keys)
        self._keys = {name: key for name, key in keys.items() if not sites or name in sites}
        changes: dict[str, object] = {"clients": None, "honest": None, "drop_rate": 0.0}
        if "data" not in experiment.model_fields_set:  # or the folder would claim the default data
            changes["data"] = "data at the sites"
        if experiment.byzantine is None and (experiment.clients or experiment.honest):
            changes["byzantine"] = Roster.of(experiment).byzantine
        experiment = experiment.model_copy(update=changes | ({} if drill else {"attack": "none"}))
        roster = Roster.of(experiment, len(self._keys))
        self._settle(experiment, roster, out, drill, patience, say)
        self._fingerprint = fingerprint(experiment, f"deployed on {list(self._keys)}")

    def _settle(
        self,
        experiment: Experiment,
        roster: Roster,
        out: Path | None,
        drill: str | None,
        patience: Patience | None,
        say: Callable[[str], None],
    ) -> None:
        self.experiment, self.roster = roster.resolve(experiment), roster
        self.folder = RunFolder(out or Path("runs") / f"{folder_name(self.experiment)}-deployed")
        self.drill, self._patience, self._say = drill, patience or Patience(), say
        if drill:
            _check_drill(drill, self.experiment, roster)

    def execute(self, *, on_round: OnRound | None = None, report: bool = True) -> Summary:
        """Train what is left to train."""

        def train() -> Summary:
            with self._sitting() as sitting:
                return self._train(sitting, on_round)

        return runner.complete(
            self.folder, self.experiment, self._fingerprint, train, report=report
        )

    @contextlib.contextmanager
    def _sitting(self) -> Iterator[Sitting]:
        with self._connected(self._server, self._keys) as sitting:
            yield sitting

    @contextlib.contextmanager
    def _connected(self, server: ServerFolder, keys: Mapping[str, bytes]) -> Iterator[Sitting]:
        briefing = Briefing.of(self.experiment, self.roster)
        with server.only_one("run"), hosted_run(Endpoint.of_server(server)) as grid:
            yield Sitting(SiteGrid(grid, keys, briefing), self._patience, self._say)

    def _plan(self, sitting: Sitting, resuming: bool) -> Plan:
        """Return the run's plan, whose data has the right shape and may have no real row."""
        experiment, saved = self.experiment, self.folder.path / names.PREPROCESSING
        given = saved if resuming else experiment.preprocessing
        fitted: Preprocessing = read_preprocessing(given) if given else sitting.survey()
        spans, device = (
            [slice(0, 2)] * self.roster.honest,
            building.choose_device(experiment.device),
        )
        return Plan(experiment, self.roster, blank_data(experiment, fitted), spans, device)

    def _evaluator(self, plan: Plan, sitting: Sitting) -> Evaluate:
        return partial(sitting.scores, plan)

    def _describe(self, plan: Plan, sites: Sequence[str], rows: Mapping[int, int]) -> None:
        table = [[i, name, 0, rows.get(i, 0)] for i, name in enumerate(sites)]
        table += [[i, f"attacker {i}", 1, 0] for i in range(len(sites), self.roster.clients)]
        header = ["client", "name", "byzantine", "samples"]
        write_text(self.folder.path / names.CLIENTS, csv_text([header, *table]))
        write_json(self.folder.path / names.PREPROCESSING, plan.data.preprocessing or {})

    def _train(self, sitting: Sitting, on_round: OnRound | None) -> Summary:
        """A run begins with every site. Once it has a checkpoint, f sites cannot hold it up."""
        sites, resuming = sitting.grid.names, (self.folder.path / names.CHECKPOINT).exists()
        spare = self.roster.f if resuming else 0
        sitting.gather(len(sites), len(sites) - spare)
        plan = self._plan(sitting, resuming)
        _ = plan.layout  # a model that does not fit the data is refused here, and not by each site
        fitted = read_preprocessing(plan.data.preprocessing or {})
        sitting.grid.briefing = Briefing.of(self.experiment, self.roster, fitted)
        if resuming:
            sitting.grid.fingerprints = (self.folder.summary() or {}).get(names.SITE_DATA, {})
        rows = sitting.prepare(spare)
        inputs = self._fingerprint.values() | {names.SITE_DATA: sitting.grid.fingerprints}
        checkpoint = runner.begin(self.folder, self.experiment, inputs)
        described = (self.folder.path / name for name in (names.CLIENTS, names.PREPROCESSING))
        if checkpoint is None or not all(path.exists() for path in described):
            self._describe(plan, sites, rows)
        loop = self._loop(plan, sitting, checkpoint, on_round)
        figures = loop.run() | {"device": str(plan.device), "sites": sites, "drill": self.drill}
        return runner.finish(self.folder, figures, plan.learner.state_dict(plan.layout, loop.model))

    def _loop(
        self, plan: Plan, sitting: Sitting, checkpoint: Checkpoint | None, on_round: OnRound | None
    ) -> Loop:
        experiment, roster, layout = self.experiment, self.roster, plan.layout
        strategy = building.build_strategy(experiment, roster, layout, plan.device, self._seed())
        colluders = plan.attackers(aggregator=strategy.aggregator) if self.drill else None
        grid: ExchangeGrid = sitting.grid
        if experiment.drop_rate:
            grid = Dropouts(grid, roster.honest, experiment.drop_rate, experiment.seed)
        if colluders:
            grid = Adversary(grid, roster.honest, colluders, layout)
        sites = len(sitting.grid.names)
        loop = Loop(
            experiment,
            roster,
            self.folder,
            strategy,
            grid,
            layout,
            wire.write(layout, layout.pack(plan.learner.model.state_dict())),
            self._evaluator(plan, sitting),
            keepers=range(sites if experiment.momentum else 0),
            attack=colluders.attack if colluders else None,
            simulated=False,
            timeout=self._patience.timeout,
        )
        loop.on_round = _Watch(loop, sitting, on_round)
        sitting.on_unscored = lambda site, kind, why: self.folder.append(
            names.INCIDENTS, (), [(loop.round, site, kind, 0, f"in scoring: {why}")]
        )
        if checkpoint:
            loop.resume(checkpoint)
        return loop

    def _seed(self) -> int:
        """Return the seed of the server's samples and buckets, which only this folder holds."""
        path = self.folder.path / SEED
        if not path.exists():
            with replacing(path) as temporary:
                temporary.unlink(missing_ok=True)
                write_private(temporary, secrets.token_bytes(16))
        return int.from_bytes(path.read_bytes()) >> 65


class _Watch:
    """Between rounds: waits while too few sites are there, and stops a run that goes nowhere."""

    def __init__(self, loop: Loop, sitting: Sitting, on_round: OnRound | None) -> None:
        self._loop, self._sitting, self._on_round, self._futile = loop, sitting, on_round, 0

    def __call__(self, progress: Progress) -> None:
        round_ = progress.round
        loop, sites = self._loop, len(self._sitting.grid.names)
        if self._on_round:
            self._on_round(progress)
        last = loop.strategy.last
        futile = last is not None and last.outcome == "too few replies"
        self._futile = self._futile + 1 if futile and not loop.experiment.drop_rate else 0
        if self._futile >= min(_FUTILE_ROUNDS, loop.experiment.rounds):
            raise ConnectionError(
                f"{self._futile} rounds in a row had too few usable replies. See "
                f"{loop.folder.path / names.INCIDENTS}. If sites are slow, raise --timeout."
            )
        if round_ < loop.experiment.rounds:
            drilled = loop.roster.clients - sites
            needed = max(1, loop.strategy.aggregator.quorum - drilled)
            self._sitting.gather(needed, needed)


def _check_drill(drill: str, experiment: Experiment, roster: Roster) -> None:
    if not roster.attackers:
        raise InputError("A drill needs attackers. Set attack, and byzantine to 1 or more.")
    attack = ATTACKS.build(experiment.attack)
    if drill.strip().lower() != (name := parse_spec(experiment.attack)[0].name):
        raise InputError(f"The experiment's attack is {name}. Give --drill {name}, or set attack.")
    if not attack.omniscient:
        raise InputError(
            f"{name} has no use for the honest updates, so it needs no drill. "
            f"A node that is started with attack={name} sends it."
        )
