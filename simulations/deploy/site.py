"""What a site does with a request: load its own data, and train or score as a client."""

import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from flwr.app import ConfigRecord, Error, Message, MessageType, MetricRecord, RecordDict

from clients import Client
from clients.request import Request
from fl_robust import ATTACKS, InputError, wire
from simulations.config import Experiment, built_in_name, split_reference
from simulations.data import partitions
from simulations.data.dataset import Data
from simulations.data.loading import load_data
from simulations.data.prepared import load_shard
from simulations.data.unused import CELL_KEYS, UnusedKey
from simulations.deploy import survey
from simulations.deploy.chunks import pack, unpack
from simulations.deploy.run_config import PREPARE, RUN_CONFIG, SITE_DATA, SURVEY, Refusal, RunConfig
from simulations.experiment import building
from simulations.experiment.client_app import EXPORT_STATE, client_app, node_context
from simulations.experiment.plan import Plan
from simulations.plugins.loading import load_module
from simulations.training.evaluation import Evaluator
from strategies.incidents import printable

SITE_KEYS = Experiment.keys_with("site")
"""The keys that a site may set for itself."""

SHARD = ".safetensors"


@dataclass
class Site:
    """Answers the server's requests at one site, for whichever run is under way.

    Attributes:
        keys: Its own values of `SITE_KEYS`. With an `attack` it is a lone Byzantine client.
        code: The user's Python files that it is willing to run.
        say: Prints for the site's operator. Errors in the data are shown in full only here.
    """

    keys: Mapping[str, Any]
    code: Sequence[Path] = ()
    say: Callable[[str], None] = print
    _run: "_JoinedRun | None" = field(default=None, init=False)

    def __post_init__(self) -> None:
        if foreign := sorted(self.keys.keys() - set(SITE_KEYS)):
            raise InputError(f"The server sets {foreign[0]}. A site sets {', '.join(SITE_KEYS)}.")
        if "data" not in self.keys:
            raise InputError("Name this site's data, as in data=patients.csv.")
        own = Experiment.of(self.keys)
        data = (split_reference(own.data) or [own.data])[0]
        for path in (*self.code, *([] if built_in_name(data) else [Path(data)])):
            if not path.exists():
                raise InputError(f"There is no file or folder {path}. Check the path.")
        building.choose_device(own.device)
        if "attack" in self.keys:
            for path in self.code:
                load_module(path)
            ATTACKS.build(own.attack)

    def __call__(self, message: Message) -> Message:
        """Answer a packed request. Whatever goes wrong becomes an error reply."""
        try:
            message.content = unpack(message.content)
            answer = self._answer(message)
            return Message(answer if isinstance(answer, Error) else pack(answer), reply_to=message)
        except (Refusal, UnusedKey) as error:
            self.say(f"This site cannot take part. {error}")
            reason = str(error)
        except Exception as error:
            self.say(f"Error: {error if isinstance(error, InputError) else repr(error)}")
            # An error may quote the data, so the server learns only its type or a missing column.
            column = re.search(
                r"(?:has no|Unknown \w+) column ('[^']*')(?:, which the model|\.)", str(error)
            )
            reason = f"{type(error).__name__}, which its own node has printed in full."
            reason = f"Its table has no column {column[1]}." if column else reason
        return Message(Error(0, reason), reply_to=message)

    def _answer(self, message: Message) -> RecordDict | Error:
        text, metadata = str(message.content.pop(RUN_CONFIG)["json"]), message.metadata
        if metadata.message_type == SURVEY:
            experiment = RunConfig.model_validate_json(text).experiment(self.code)
            site_column = partitions.site_column(experiment)
            report = survey.describe(self._with_own_keys(experiment), without=site_column)
            return RecordDict({SURVEY: ConfigRecord({"json": report.model_dump_json()})})
        key = (metadata.run_id, metadata.group_id, text)
        if self._run is None or self._run.key != key:
            self._run = None  # so that two runs' data are never in memory together
            self._run = self._join(RunConfig.model_validate_json(text), key)
        answer = self._run.answer(message)
        if not isinstance(answer, Error):
            answer[SITE_DATA] = ConfigRecord({"fingerprint": self._run.fingerprint})
        return answer

    def _join(self, config: RunConfig, key: tuple[int, str, str]) -> "_JoinedRun":
        experiment, roster, number = config.experiment(self.code), config.roster, int(key[1])
        data = self._load(experiment, config)
        device = building.choose_device(self.keys.get("device", "auto"))
        plan = Plan(experiment, roster, data, [slice(0, len(data.x_train))], device)
        own = plan.honest_client(number, data.x_train, data.y_train)
        try:
            plan.adopt_constants(config.constants, "the server's")
        except InputError as error:
            raise Refusal(str(error)) from None
        client: Client = own
        if attack := self.keys.get("attack"):
            client = building.build_attacker(
                experiment.model_copy(update={"attack": attack}),
                replace(roster, honest=max(1, min(roster.honest, roster.clients - 1))),
                own,
                classes=data.classes,
            )
        for note in data.notes:
            self.say(printable(note))
        self.say(f"Training on {len(data.x_train):,} rows, as client {number} of {roster.clients}.")
        return _JoinedRun(key, plan, client, number)

    def _with_own_keys(self, experiment: Experiment, **more: str) -> Experiment:
        return Experiment.of(experiment.values() | {**self.keys, "partition": "iid", **more})

    def _load(self, experiment: Experiment, run_config: RunConfig) -> Data:
        assert run_config.preprocessing is not None
        if self.keys["data"].endswith(SHARD):
            return load_shard(self.keys["data"], run_config.preprocessing)
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder) / "preprocessing.json"
            file.write_text(run_config.preprocessing.model_dump_json(), "utf-8")
            shared = set(CELL_KEYS) - self.keys.keys()  # the server's may be meant for other sites
            return load_data(self._with_own_keys(experiment, preprocessing=str(file)), shared)


class _JoinedRun:
    """A site's state in one run, such as its momentum."""

    def __init__(self, key: tuple[int, str, str], plan: Plan, client: Client, number: int) -> None:
        self.key, self._plan, self._evaluate = key, plan, Evaluator(plan)
        self.fingerprint = plan.data.fingerprint
        self._app = client_app(plan, lambda _: client)
        self._context = node_context(number, plan.roster.clients)

    def answer(self, message: Message) -> RecordDict | Error:
        kind = message.metadata.message_type
        if kind == PREPARE:
            return RecordDict({wire.METRICS: MetricRecord({"rows": len(self._plan.data.x_train)})})
        if kind == EXPORT_STATE and self._plan.mods:
            return Error(0, "A site with mods keeps its state to itself.")
        if kind != MessageType.EVALUATE:
            reply = self._app(message, self._context)
            return reply.error if reply.has_error() else reply.content
        request = Request(message.content, self._plan.device, self._plan.layout.buffers)
        scores = self._evaluate(request.model, final=request.config["final"])
        known: Any = {name: value for name, value in scores.items() if value is not None}
        return RecordDict({wire.METRICS: MetricRecord(known)})
