"""The engine whose clients are the sites of a federation."""

import contextlib
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fl_robust import ATTACKS, InputError
from fl_robust.errors import unknown
from fl_robust.spec import parse_spec
from simulations.config import Experiment
from simulations.data.prepared import blank_data
from simulations.data.preprocessing import read_preprocessing
from simulations.deploy.federation import Endpoint, ServerFolder, write_private
from simulations.deploy.grid import SiteGrid
from simulations.deploy.processes import Program
from simulations.deploy.queries import SiteQueries, SiteScores, Timeouts
from simulations.deploy.run_config import RunConfig
from simulations.deploy.runtime import hosted_run
from simulations.engines.base import Engine
from simulations.experiment import building
from simulations.experiment.plan import Plan
from simulations.experiment.roster import Roster
from simulations.storage import run_folder as names
from simulations.storage.files import replacing
from simulations.storage.run_folder import SITE_DATA, RunFolder
from strategies import RobustStrategy
from strategies.exchange import ExchangeGrid

SEED = "server.seed"

_FUTILE_ROUNDS = 3
"""After so many rounds in a row with too few usable replies, the run stops."""


class SiteEngine(Engine):
    """Runs the clients on untrusted sites, over a SuperLink.

    Args:
        collude: The name of the experiment's attack, to let its attackers see the honest updates
            from within this process. Otherwise any attacker is a node of its own.
    """

    simulated = False
    folder_suffix = "-deployed"

    def __init__(
        self,
        experiment: Experiment,
        roster: Roster,
        collude: str | None,
        timeouts: Timeouts | None,
        say: Callable[[str], None],
    ) -> None:
        self.experiment, self.roster = roster.resolve(experiment), roster
        if collude:
            _check_collusion(collude, self.experiment, roster)
        building.strategy_class(experiment)
        self.colluding, self._collude = bool(collude), collude
        self._timeouts, self._say = timeouts or Timeouts(), say
        self.timeout, self._futile = self._timeouts.replies, 0

    @contextlib.contextmanager
    def _connected(
        self,
        folder: RunFolder,
        server: ServerFolder,
        keys: dict[str, bytes],
        programs: Sequence[Program] = (),
    ) -> Iterator[None]:
        """Wait until the sites are ready: all for a new run, and all but f to resume one."""
        self._folder, resuming = folder, (folder.path / names.CHECKPOINT).exists()
        spare = self.roster.f if resuming else 0
        with server.only_one("run"), hosted_run(Endpoint.of_server(server)) as link:
            grid = self._grid = SiteGrid(link, keys, RunConfig.of(self.experiment, self.roster))
            self._sites = SiteQueries(grid, self._timeouts, self._say, programs)
            self._sites.wait_for(len(keys), len(keys) - spare)
            self._settle_plan(resuming)
            _ = self.plan.layout  # a model that does not fit is refused here, not by each site
            grid.run_config = RunConfig.of(self.experiment, self.roster, self.plan)
            if resuming:
                grid.fingerprints = (folder.summary() or {}).get(SITE_DATA, {})
            self._rows = self._sites.prepare(spare)
            yield

    def _settle_plan(self, resuming: bool) -> None:
        """Set `plan`, if that has to wait until the sites are connected."""

    def start(self) -> contextlib.AbstractContextManager[ExchangeGrid]:
        return contextlib.nullcontext(self._grid)

    def server_seed(self, folder: RunFolder) -> int:
        """Return a secret seed, which only the run's folder holds."""
        path = folder.path / SEED
        if not path.exists():
            with replacing(path) as temporary:
                write_private(temporary, secrets.token_bytes(16))
        return int.from_bytes(path.read_bytes()) >> 65

    def inputs(self) -> dict[str, Any]:
        return {SITE_DATA: self._grid.fingerprints}

    def figures(self) -> dict[str, Any]:
        return super().figures() | {"sites": self._grid.names, "drill": self._collude}

    def between_rounds(self, done: int, strategy: RobustStrategy) -> None:
        """Wait while too few sites are connected, and stop if rounds keep failing."""
        futile = strategy.last is not None and strategy.last.outcome == "too few replies"
        self._futile = self._futile + 1 if futile and not self.experiment.drop_rate else 0
        if self._futile >= min(_FUTILE_ROUNDS, self.experiment.rounds):
            raise ConnectionError(
                f"{self._futile} rounds in a row had too few usable replies. See "
                f"{self._folder.path / names.INCIDENTS}. If sites are slow, raise --timeout."
            )
        if done < self.experiment.rounds:
            colluders = self.roster.clients - len(self._grid.names)
            needed = max(1, strategy.aggregator.quorum - colluders)
            self._sites.wait_for(needed, needed)


class RemoteSites(SiteEngine):
    """The sites of a running server. This process sees none of their data.

    They are the honest clients. The experiment's dropouts are left out, and so are its attackers
    unless they `collude`. Its f is kept.
    """

    def __init__(
        self,
        experiment: Experiment,
        server: ServerFolder,
        *,
        sites: Sequence[str] = (),
        collude: str | None = None,
        timeouts: Timeouts | None = None,
        say: Callable[[str], None] = print,
    ) -> None:
        self._server, keys = server, server.site_keys()
        for name in sorted(set(sites) - keys.keys()):
            raise unknown("site", name, keys)
        if experiment.server_samples:
            raise InputError(
                "server_samples takes rows from the data, and this server has none. Leave it out, "
                "and choose a rule that needs no trusted update."
            )
        self._keys = {name: key for name, key in keys.items() if not sites or name in sites}
        changes: dict[str, object] = {"clients": None, "honest": None, "drop_rate": 0.0}
        if "data" not in experiment.model_fields_set:  # or the folder would claim the default data
            changes["data"] = "data at the sites"
        if experiment.byzantine is None and (experiment.clients or experiment.honest):
            changes["byzantine"] = Roster.of(experiment).byzantine
        experiment = experiment.model_copy(update=changes | ({} if collude else {"attack": "none"}))
        super().__init__(experiment, Roster.of(experiment, len(self._keys)), collude, timeouts, say)
        self.data_fingerprint = f"deployed on {list(self._keys)}"

    def connect(self, folder: RunFolder) -> contextlib.AbstractContextManager[None]:
        return self._connected(folder, self._server, self._keys)

    def _settle_plan(self, resuming: bool) -> None:
        """Build the plan on blank rows that have the shape of the sites' data."""
        experiment = self.experiment
        given = self._folder.path / names.PREPROCESSING if resuming else experiment.preprocessing
        data = blank_data(experiment, read_preprocessing(given) if given else self._sites.survey())
        spans = [slice(0, 2)] * self.roster.honest
        device = building.choose_device(experiment.device)
        self.plan = Plan(experiment, self.roster, data, spans, device)
        self.evaluate = SiteScores(self._sites, self.plan)

    def describe_clients(self) -> list[dict[str, Any]]:
        return [{"name": n, "samples": self._rows.get(i, 0)} for i, n in enumerate(self._keys)]


def _check_collusion(named: str, experiment: Experiment, roster: Roster) -> None:
    if not roster.attackers:
        raise InputError("--drill needs attackers. Set attack, and byzantine to 1 or more.")
    attack = ATTACKS.build(experiment.attack)
    if named.strip().lower() != (name := parse_spec(experiment.attack)[0].name):
        raise InputError(f"The experiment's attack is {name}. Give --drill {name}, or set attack.")
    if attack.poisons or not attack.omniscient:
        cause = "has no use for the honest updates, so it needs no drill"
        if attack.omniscient:
            cause = "trains on poisoned data, which attackers within the server do not have"
        raise InputError(f"{name} {cause}. A node that is started with attack={name} sends it.")
