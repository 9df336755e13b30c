"""The server and the sites in one process, with all that passes between them on record."""

import contextlib
import copy
import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from flwr.app import ConfigRecord, Error, Message, RecordDict
from safetensors.torch import load_file
from sklearn.datasets import load_digits

from fl_robust import InputError
from simulations.cli.deploy import PRESETS
from simulations.config import Experiment
from simulations.deploy import chunks, engine
from simulations.deploy.chunks import pack, unpack
from simulations.deploy.engine import SEED, RemoteSites
from simulations.deploy.federation import ServerFolder, create
from simulations.deploy.queries import Timeouts
from simulations.deploy.run_config import RUN_CONFIG
from simulations.deploy.site import Site
from simulations.engines.private import allow_messages
from simulations.experiment.roster import Roster
from simulations.runner import Run, run_experiment
from simulations.storage.experiment_file import load_experiment
from strategies.exchange import ExchangeGrid
from tests.simulations.deploy.hospitals import KEYS, NAMES, model_in, write_tables
from tests.simulations.runs import table


class Federation(ExchangeGrid):
    def __init__(self, folder):
        super().__init__()
        allow_messages()
        self.folder, self.tables = folder, write_tables(folder / "tables")
        create(folder, "127.0.0.1:1", NAMES)
        self.server = ServerFolder.at(folder)
        self.ids = {900 - 7 * i: name for i, name in enumerate(NAMES)}
        self.said, self.sent, self.replies, self.away, self.sites = [], [], [], set(), {}
        for name in NAMES:
            self.start(name)

    def start(self, name, code=(), **keys):
        self.sites[name] = Site({"data": str(self.tables[name])} | keys, code, self.said.append)

    def edit(self, name, change):
        change(pd.read_csv(self.tables[name])).to_csv(self.tables[name], index=False)

    def get_node_ids(self):
        return [id_ for id_, name in self.ids.items() if name not in self.away]

    def get_nodes(self):
        keys = self.server.site_keys()
        ids = reversed(self.get_node_ids())
        return [SimpleNamespace(node_id=i, public_key=keys[self.ids[i]]) for i in ids]

    def send_and_receive(self, messages, *, timeout=None):
        replies = []
        for message in messages:
            name = self.ids[message.metadata.dst_node_id]
            self.sent.append((name, message.metadata.message_type, unpack(message.content)))
            replies.append(self.sites[name](copy.deepcopy(message)))
        self.replies += replies
        return replies

    def submit(self, out="run", sites=(), drill=None, on_round=None, **keys):
        sites = RemoteSites(
            Experiment.of(KEYS | keys),
            self.server,
            sites=sites,
            collude=drill,
            timeouts=Timeouts(1, 0.01),
            say=self.said.append,
        )
        return Run(sites, self.folder / out).execute(report=False, on_round=on_round)

    def simulate(self, **keys):
        """Return the keys with which a deployment trains on just the simulation's inputs."""
        keys |= {"data": str(self.folder / "tables"), "test_fraction": 0}
        run_experiment(Experiment.of(KEYS | keys), self.folder / "simulated", report=False)
        return keys | {"preprocessing": str(self.folder / "simulated" / "preprocessing.json")}


@pytest.fixture
def federation(tmp_path, monkeypatch):
    federation = Federation(tmp_path)
    monkeypatch.setattr(engine.Endpoint, "of_server", lambda folder: None)
    monkeypatch.setattr(engine, "hosted_run", lambda _: contextlib.nullcontext(federation))
    return federation


def test_sites_with_other_categories_order_and_classes_train_one_model(federation, tmp_path):
    federation.edit("west", lambda rows: rows[rows.outcome == "ill"])
    summary = federation.submit(rounds=10, data=str(tmp_path / "not on the server.csv"))
    assert (summary["status"], summary["sites"]) == ("completed", NAMES)
    assert summary["test_accuracy"] > 0.85
    fitted = json.loads((tmp_path / "run" / "preprocessing.json").read_text())
    assert fitted["columns"][2]["categories"] == ["general", *(f"unit {n}" for n in NAMES)]
    assert [row["name"] for row in table(tmp_path / "run" / "clients.csv")] == NAMES


def test_four_real_hospitals(federation, shared_data):
    rows = pd.read_csv(shared_data / "tabular" / "heart_disease_uci.csv")
    rows["heart_disease_status"] = rows.heart_disease_status > 0
    for name, (_, own) in zip(NAMES, rows.groupby("dataset_location"), strict=True):
        own.to_csv(federation.tables[name], index=False)
    keys = {"target": "heart_disease_status", "partition": "column(dataset_location)"}
    assert federation.submit(rounds=15, **keys)["test_accuracy"] > 0.75
    assert "dataset_location" not in (federation.folder / "run" / "preprocessing.json").read_text()


def test_sites_with_images(federation, tmp_path):
    digits = load_digits()
    for i, name in enumerate(NAMES):
        np.savez(tmp_path / name, x=digits.images[i::4], y=digits.target[i::4])
        federation.start(name, data=str(tmp_path / f"{name}.npz"))
    assert federation.submit(target=None, rounds=15)["test_accuracy"] > 0.8


@pytest.mark.parametrize(
    ("keys", "drill"),
    [
        ({"model": "mlp"}, None),
        ({"algorithm": "sgd", "local_steps": 1}, None),
        ({"attack": "alie(z=1)"}, "alie"),
    ],
)
def test_the_deployed_model_is_the_simulated_one(federation, tmp_path, keys, drill):
    summary = federation.submit(drill=drill, **federation.simulate(**keys))
    torch.testing.assert_close(model_in(tmp_path / "run"), model_in(tmp_path / "simulated"))
    assert bool(summary["byzantine_weight"]) == bool(drill)


def test_a_run_resumes_with_its_seed_and_with_nodes_that_were_restarted(federation, tmp_path):
    keys = {"byzantine": 0, "clients_per_round": 2, "aggregator": "mean"}
    federation.submit("whole", rounds=8, **keys)
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / SEED).write_bytes((tmp_path / "whole" / SEED).read_bytes())
    federation.submit(rounds=3, **keys)
    for name in NAMES:
        federation.start(name)
    federation.submit(rounds=8, **keys)
    assert torch.equal(model_in(tmp_path / "run"), model_in(tmp_path / "whole"))
    federation.submit("other", rounds=8, **keys)
    assert not torch.equal(model_in(tmp_path / "other"), model_in(tmp_path / "whole"))


@pytest.mark.parametrize("drill", [None, "alie"])
def test_a_node_is_sent_no_update_seed_or_path_and_only_if_it_is_named(federation, tmp_path, drill):
    keys = {"attack": "alie", "momentum": 0, "data": str(tmp_path / "tables")}
    federation.submit(sites=NAMES[1:], drill=drill, **keys)
    assert {name for name, _, _ in federation.sent} == set(NAMES[1:])
    seed = (tmp_path / "run" / SEED).read_bytes()
    assert (tmp_path / "run" / SEED).stat().st_mode & 0o777 == 0o600
    replied = [unpack(reply.content).get("arrays", {}) for reply in federation.replies]
    updates = [[a.data for a in arrays.values()] for arrays in replied if arrays]
    assert len(updates) == 3 * KEYS["rounds"]
    for _, _, content in federation.sent:
        assert set(content) <= {"arrays", "config", RUN_CONFIG}
        words = repr(content.config_records)
        assert str(int.from_bytes(seed) >> 65) not in words and str(tmp_path) not in words
    models = [[a.data for a in c["arrays"].values()] for _, k, c in federation.sent if k == "train"]
    assert all(models[i] == models[i - i % 3] for i in range(len(models)))


@pytest.mark.parametrize("attack", ["alie", "sf", "nonfinite", "label_flip"])
def test_a_lone_byzantine_node_is_outvoted(federation, tmp_path, attack):
    federation.submit("clean", rounds=8)
    federation.start("north", attack=attack)
    assert federation.submit(rounds=8)["test_accuracy"] > 0.85
    assert not torch.equal(model_in(tmp_path / "run"), model_in(tmp_path / "clean"))


@pytest.mark.parametrize(
    ("keys", "drill", "words"),
    [({}, "alie", "needs attackers"), ({"attack": "sf"}, "alie", "attack is sf")],
)
def test_a_drill_must_be_named(federation, keys, drill, words):
    with pytest.raises(InputError, match=words):
        federation.submit(drill=drill, **keys)


def test_a_missing_column_is_named_and_the_folder_stays_free(federation):
    federation.edit("south", lambda rows: rows.drop(columns="dose"))
    with pytest.raises(InputError, match=r"south is not ready\. Its table has no column 'dose'"):
        federation.submit()
    assert federation.submit(sites=["east", "north", "west"])["status"] == "completed"


def test_a_cell_is_quoted_to_its_own_site_only(federation):
    federation.edit("south", lambda rows: rows.assign(age=["Jane Doe", *rows.age[1:]]))
    with pytest.raises(InputError, match="south is not ready") as caught:
        federation.submit()
    assert "Jane Doe" not in str(caught.value)
    assert any("Jane Doe" in line for line in federation.said)


def test_a_site_runs_only_the_code_that_it_was_given(federation, tmp_path):
    source = "import torch\ndef build(in_features):\n    return torch.nn.Linear(in_features, 2)\n"
    (tmp_path / "net.py").write_text(source)
    (tmp_path / "copy.py").write_text(source, newline="\r\n")
    model = f"{tmp_path / 'net.py'}:build"
    with pytest.raises(InputError, match=r"--code net\.py"):
        federation.submit(model=model)
    for name in NAMES:
        federation.start(name, [tmp_path / "copy.py"])
    assert federation.submit(model=model)["status"] == "completed"


NET = """
import torch
from layers import Centred

def build(in_features):
    frozen = torch.nn.Linear(in_features, 16).requires_grad_(False)
    return torch.nn.Sequential(frozen, Centred(), torch.nn.Linear(16, 2))
"""
LAYERS = """
import torch

class Centred(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(16))

    def forward(self, x):
        if self.training:
            self.centre.lerp_(x.detach().mean(0), 0.1)
        return x - self.centre
"""


@pytest.fixture
def own_model(federation, tmp_path):
    for folder in (tmp_path / name for name in ("code", *NAMES)):
        folder.mkdir()
        (folder / "net.py").write_text(NET)
        (folder / "layers.py").write_text(LAYERS)
        if folder.name in NAMES:
            federation.start(folder.name, [folder / "net.py"])
    return f"{tmp_path / 'code' / 'net.py'}:build"


@pytest.mark.parametrize("keys", [{}, {"algorithm": "sgd", "local_steps": 1}, {"attack": "alie"}])
def test_frozen_layers_and_own_buffers_train_score_and_resume(federation, own_model, keys):
    keys, drill = federation.simulate(model=own_model, **keys), keys.get("attack")
    federation.submit(drill=drill, **keys | {"rounds": 2})
    for name in NAMES:
        federation.start(name, federation.sites[name].code)
    assert federation.submit(drill=drill, **keys)["train_loss"] > 0
    run = federation.folder / "run"
    torch.testing.assert_close(model_in(run), model_in(federation.folder / "simulated"))
    assert load_file(run / "model.safetensors")["1.centre"].any()
    assert not table(run / "incidents.csv")


def test_a_site_needs_the_servers_version_of_what_the_model_imports(federation, own_model):
    federation.submit("first", model=own_model)
    for name in ("code", *NAMES[1:]):
        (federation.folder / name / "layers.py").write_text(LAYERS.replace("0.1", "0.9"))
    with pytest.raises(InputError, match=r"^east is not ready.* module layers, which net\.py"):
        federation.submit(model=own_model)
    (federation.folder / "east" / "layers.py").write_text(LAYERS.replace("0.1", "0.9"))
    federation.submit(**federation.simulate(model=own_model))
    torch.testing.assert_close(*(model_in(federation.folder / n) for n in ("run", "simulated")))


def test_a_site_whose_table_was_replaced_is_named_and_left_out(federation, tmp_path):
    def replace_table(name):
        federation.edit(name, lambda rows: rows.assign(age=rows.age + 1))
        federation.start(name)

    federation.submit(rounds=2)
    replace_table("north")
    assert federation.submit(rounds=4)["refused_replies"] == 2
    assert any(line.startswith("north is not ready. Its data has") for line in federation.said)
    assert {row["client"] for row in table(tmp_path / "run" / "incidents.csv")} == {"1"}
    replace_table("west")
    with pytest.raises(InputError, match=r"(?s)north .* has changed.*west .* has changed"):
        federation.submit(rounds=6)


def test_sites_that_cannot_score_are_recorded_and_too_many_stop_the_run(federation, tmp_path):
    def cannot_score(name):
        site = federation.sites[name]
        federation.sites[name] = lambda message: (
            Message(Error(0, "no GPU left"), reply_to=message)
            if message.metadata.message_type == "evaluate"
            else site(message)
        )

    cannot_score("east")
    assert federation.submit()["test_accuracy"] > 0.8
    found = [(r["round"], r["client"], r["reason"]) for r in table(tmp_path / "run/incidents.csv")]
    assert found == [(round_, "0", "in scoring: no GPU left") for round_ in "024"]
    cannot_score("north")
    cannot_score("south")
    with pytest.raises(ConnectionError, match="Only 1 of the 4 sites could score"):
        federation.submit("other")


def test_a_silent_site_does_not_stall_the_others(federation):
    federation.start("north", attack="silent")
    summary = federation.submit(sites=NAMES[:3], rounds=8)
    assert summary["test_accuracy"] > 0.85
    assert (summary["padded_rounds"], summary["guaranteed"]) == (8, False)


def test_false_scores_are_trimmed(federation):
    honest, clean = federation.sites["east"], federation.submit("clean")

    def liar(message):
        reply = honest(message)
        if message.metadata.message_type != "evaluate":
            return reply
        content = unpack(reply.content)
        content["metrics"].update(train_loss=float("nan"), test_accuracy=-9.0, extra=1)
        return Message(pack(content), reply_to=message)

    federation.sites["east"] = liar
    summary = federation.submit()
    assert summary.keys() == clean.keys()
    others = [unpack(reply.content)["metrics"] for reply in federation.replies[-3:]]
    for key in ("train_loss", "test_accuracy"):
        assert min(m[key] for m in others) <= summary[key] <= max(m[key] for m in others)


def test_a_run_begins_with_all_sites_and_resumes_without_f(federation, tmp_path):
    federation.away = {"west"}
    with pytest.raises(TimeoutError, match="not connected: west"):
        federation.submit()
    federation.away = set()
    federation.submit(rounds=2)
    federation.away = {"west"}
    assert federation.submit(rounds=4)["refused_replies"] == 2
    incidents = table(tmp_path / "run" / "incidents.csv")
    assert {(row["client"], row["kind"]) for row in incidents} == {("3", "missing")}


def test_rounds_are_not_used_up_while_too_few_sites_are_there(federation):
    def leave(progress):
        round_ = progress.round
        federation.away = set(NAMES[1:]) if round_ == 2 else set()

    with pytest.raises(TimeoutError):
        federation.submit(on_round=leave, checkpoint_seconds=0)
    federation.away = set()
    assert federation.submit()["skipped_rounds"] == 0


def test_a_run_in_which_every_site_fails_does_not_complete(federation):
    def break_all(progress):
        garbage = RecordDict({"0": ConfigRecord({"piece": b"?"})})
        federation.sites = dict.fromkeys(NAMES, lambda m: Message(garbage, reply_to=m))

    with pytest.raises(ConnectionError, match="too few usable replies"):
        federation.submit(on_round=break_all)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({}, "Name this site's data"),
        ({"data": "absent.csv"}, "no file"),
        ({"data": "digits", "lr": 1}, "The server sets lr"),
        ({"data": "digits", "attack": "alei"}, "alie"),
    ],
)
def test_a_site_checks_its_keys_before_it_connects(keys, words):
    with pytest.raises(InputError, match=words):
        Site(keys)


def test_sealed_content_comes_back_and_cannot_be_guessed(monkeypatch):
    monkeypatch.setattr(chunks, "PIECE_BYTES", 100)
    content = RecordDict({"a": ConfigRecord({"zeros": bytes(1000), "empty": ""})})
    packed = [pack(content), pack(content)]
    assert unpack(packed[0]) == content and unpack(pack(RecordDict())) == RecordDict()
    ids = [record.object_id for each in packed for record in each.values()]
    assert len(set(ids)) == len(ids) == 22
    with pytest.raises(ValueError, match="repeats"):
        unpack(RecordDict({"0": packed[0]["0"], "1": packed[0]["0"]}))


@pytest.mark.parametrize("preset", sorted(PRESETS.glob("*.toml")), ids=lambda path: path.stem)
def test_the_presets_take_local_steps(preset):
    experiment = load_experiment(preset)
    assert experiment.algorithm == "fedavg" and experiment.local_steps > 1
    assert Roster.of(experiment).f == 1


def test_a_misspelt_target_is_named_at_the_server(federation):
    with pytest.raises(InputError, match="has no column 'outcme'"):
        federation.submit(target="outcme")


def test_sites_use_any_format_and_the_keys_that_suit_them(federation, tmp_path):
    for name, write in ("east.parquet", "to_parquet"), ("west.xlsx", "to_excel"):
        getattr(pd.read_csv(federation.tables[name[:4]]), write)(tmp_path / name, index=False)
        federation.start(name[:4], data=str(tmp_path / name))
    assert federation.submit(encoding="cp1252", rounds=10)["test_accuracy"] > 0.85
    with pytest.raises(InputError, match="image_size has no effect on tables"):
        federation.submit("other", image_size=8)


def test_a_site_with_its_own_spelling_of_the_labels_is_named(federation):
    federation.edit("north", lambda rows: rows.assign(outcome=rows.outcome.str[0]))
    with pytest.raises(InputError, match="i, w in north"):
        federation.submit()
    assert federation.submit(distinct="i,w")["status"] == "completed"
