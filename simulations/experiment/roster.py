"""Who takes part in an experiment, and whether its defence can take that."""

from bisect import bisect
from dataclasses import dataclass

from fl_robust import ATTACKS, Aggregator, InputError, MoNNA, make_aggregator
from fl_robust.spec import parse_spec
from simulations.config import DEFAULT_CLIENTS, Experiment
from simulations.plugins.loading import load_module

MOST_CLIENTS = 10_000_000

_CONFIDENCE = 0.99


@dataclass(frozen=True)
class Roster:
    """Clients are numbered from 0, the honest first. The strategy is never told which they are."""

    clients: int
    honest: int
    per_round: int
    f: int
    byzantine: int
    """As the experiment says. With no attack, they are honest too."""

    @property
    def attackers(self) -> int:
        return self.clients - self.honest

    def resolve(self, experiment: Experiment) -> Experiment:
        """Return `experiment` with these numbers in place of its defaults."""
        numbers = {
            "clients": self.clients,
            "honest": None,
            "byzantine": self.byzantine,
            "f": self.f,
        }
        return experiment.model_copy(update=numbers)

    @classmethod
    def of(cls, experiment: Experiment, sites: int | None = None) -> "Roster":
        """Count the clients, given how many the data fixes, or raise if the run is impossible."""
        for path in experiment.plugins:
            load_module(path)
        attacks = [str(call) for call in parse_spec(experiment.attack)] != ["none"]
        if attacks:
            ATTACKS.build(experiment.attack)
        byzantine = experiment.byzantine
        if byzantine is None:
            byzantine = _default_byzantine(experiment, sites or experiment.honest, attacks)
        clients, honest = _count(experiment, byzantine, byzantine if attacks else 0, sites)
        if max(clients, byzantine) > MOST_CLIENTS:
            key = max(("clients", "honest", "byzantine"), key=lambda k: getattr(experiment, k) or 0)
            raise InputError(
                f"{key} = {getattr(experiment, key)} is too many: an experiment can have "
                f"{MOST_CLIENTS:,} clients at most."
            )
        per_round = experiment.clients_per_round or clients
        if per_round > clients:
            raise InputError(f"clients_per_round = {per_round}, but there are {clients} clients.")
        f = min(byzantine, per_round) if experiment.f is None else experiment.f
        roster = cls(clients, honest, per_round, f, byzantine)
        roster._check_defence(experiment, honest_fixed=bool(sites or experiment.honest))
        _check_algorithm(experiment)
        return roster

    def _check_defence(self, experiment: Experiment, *, honest_fixed: bool) -> None:
        defence = make_aggregator(experiment.aggregator, f=self.f)
        if isinstance(rule := defence.stages[-1], MoNNA) and rule.trusted >= self.honest:
            raise InputError(f"monna must trust an honest client: one of 0 to {self.honest - 1}.")
        if "reference" in defence.needs and not experiment.server_samples:
            raise InputError(
                f"{defence.spec} needs a trusted update. Give the server rows of its own, as with "
                "server_samples = 100."
            )
        if self.per_round >= defence.min_n:
            defence.check(self.per_round)
            return
        cause = f"{defence.spec} needs {defence.min_n} clients a round to withstand f = {self.f}"
        if self.per_round < self.clients:
            raise InputError(
                f"{cause}, but clients_per_round = {self.per_round}.\n"
                + self._sampling_advice(experiment)
            )
        key = "byzantine" if experiment.f is None else "f"
        # Where the honest clients are fixed, each attacker fewer is a client fewer.
        shrinks = key == "byzantine" and self.attackers > 0 and honest_fixed

        def too_many(f: int) -> bool:
            return _rule(experiment, f).min_n > (self.honest + f if shrinks else self.clients)

        least_refused = bisect(range(min(self.f, self.clients)), False, key=too_many)
        fix = f", or set {key} = {least_refused - 1} or less" if least_refused else ""
        raise InputError(f"{cause}, but there are {self.clients}. Add clients{fix}.")

    def _sampling_advice(self, experiment: Experiment) -> str:
        from scipy.stats import hypergeom

        size = _rule(experiment, self.byzantine if experiment.f is None else self.f).min_n
        advice = f"Sample {size} or more" if size <= self.clients else "Add clients"
        in_sample = hypergeom(self.clients, min(self.byzantine, self.clients), self.per_round)
        likely = int(in_sample.ppf(_CONFIDENCE))
        needs = _rule(experiment, likely).min_n
        if needs <= self.per_round:
            return (
                f"{advice}, or set f = {likely}: enough in {in_sample.cdf(likely):.1%} of rounds."
            )
        return (
            f"{advice}. f = {likely} is enough in {in_sample.cdf(likely):.1%} of such rounds, "
            f"but the rule then needs {needs}."
        )


def _rule(experiment: Experiment, f: int) -> Aggregator:
    return make_aggregator(experiment.aggregator, f=f)


def _default_byzantine(experiment: Experiment, honest: int | None, attacks: bool) -> int:
    """A fifth of all clients, and at least one for an attack that the user named."""
    fifth = honest // 4 if honest else (experiment.clients or DEFAULT_CLIENTS) // 5
    return max(fifth, int(attacks and "attack" in experiment.model_fields_set))


def _count(
    experiment: Experiment, byzantine: int, attackers: int, sites: int | None
) -> tuple[int, int]:
    clients, honest = experiment.clients, experiment.honest
    if sites is not None:
        if honest not in (None, sites) or clients not in (None, sites + attackers):
            raise InputError(
                f"The data has {sites} sites, which are the honest clients. Leave out clients and "
                "honest, and add attackers with byzantine."
            )
        return sites + attackers, sites
    if honest is not None:
        if clients not in (None, honest + byzantine):
            raise InputError("clients is not honest + byzantine. Give clients or honest, not both.")
        clients = honest + byzantine
    clients = clients or DEFAULT_CLIENTS
    if attackers >= clients:
        raise InputError(
            f"byzantine = {attackers} leaves none of the {clients} clients honest. "
            "Lower byzantine, or raise clients."
        )
    return clients, clients - attackers


def _check_algorithm(experiment: Experiment) -> None:
    for key in Experiment.keys_with("fedavg"):
        changed = getattr(experiment, key) != Experiment.model_fields[key].default
        if changed and experiment.algorithm == "sgd":
            raise InputError(
                f'{key} has no effect under sgd. Set algorithm = "fedavg", or drop it.'
            )
