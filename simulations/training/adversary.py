"""Grids that stand between the strategy and the engine: the adversary, and a lossy network."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from flwr.app import Message, MetricRecord
from torch import Tensor

from clients import ByzantineClient
from clients.request import Request
from fl_robust import Attack, wire
from fl_robust.layout import Parts, all_finite
from fl_robust.seeding import stream
from simulations.experiment.plan import Plan
from strategies.exchange import ExchangeGrid
from strategies.incidents import ignore
from strategies.protocol import Replies, Requests
from strategies.screen import Contents, Screen, Updates, arrays_in, received


class _Wrapper(ExchangeGrid):
    """Acts on training requests, and passes all others on."""

    def __init__(self, grid: ExchangeGrid, plan: Plan) -> None:
        super().__init__()
        self._grid, self._plan, self._honest = grid, plan, plan.roster.honest

    def get_node_ids(self) -> Iterable[int]:
        return self._grid.get_node_ids()

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        if (requests := Requests.of(messages)).is_training:
            return self._train(requests, timeout)
        return self._grid.send_and_receive(requests, timeout=timeout)

    def _train(self, requests: Requests, timeout: float | None) -> Iterable[Message]:
        raise NotImplementedError


class Dropouts(_Wrapper):
    """Loses the requests to honest clients at `drop_rate`, and those that `attack` ignores."""

    def __init__(self, grid: ExchangeGrid, plan: Plan, attack: Attack | None) -> None:
        super().__init__(grid, plan)
        self._attack = attack

    def _train(self, requests: Requests, timeout: float | None) -> Iterable[Message]:
        experiment, silent = self._plan.experiment, set[int]()
        round_ = wire.config_in(requests.content)[wire.ROUND]
        if experiment.drop_rate:
            draws = stream(experiment.seed, "dropouts", str(round_)).random(self._honest)
            silent.update((draws < experiment.drop_rate).nonzero()[0].tolist())
        if self._attack and self._attack.is_silent(round_):
            silent.update(node for node in requests.nodes if node >= self._honest)
        if silent:
            requests = requests.only([node for node in requests.nodes if node not in silent])
        return self._grid.send_and_receive(requests, timeout=timeout)


class Adversary(_Wrapper):
    """Asks the honest clients first, shows their updates to the colluders, and answers for those.

    No update leaves this process. Colluders who poison their data train with the honest clients.

    Args:
        trusted_update: Gives the server's own, with which an adaptive attack tries the defence.
        momenta: The engine's matrix of the clients' updates. Crafted ones join them there, so that
            the strategy finds all of a round's updates in one matrix.
    """

    def __init__(
        self,
        grid: ExchangeGrid,
        plan: Plan,
        colluders: ByzantineClient,
        trusted_update: Callable[[], Tensor | None],
        momenta: Tensor | None,
    ) -> None:
        super().__init__(grid, plan)
        self._colluders, self._trusted_update = colluders, trusted_update
        self._poisons, self._buffers = colluders.attack.poisons, plan.layout.buffers
        self._spare = None if momenta is None or self._poisons else momenta[self._honest :]
        self._spare_rows = () if self._spare is None else self._spare.unbind()
        self._screen = Screen()

    def _train(self, requests: Requests, timeout: float | None) -> Replies:
        attackers = [node for node in requests.nodes if node >= self._honest]
        honest = requests.only([node for node in requests.nodes if node < self._honest])
        asked = requests if self._poisons else honest
        replies = Replies.of(asked, self._grid.send_and_receive(asked, timeout=timeout))
        if not attackers:
            return replies
        request = Request(requests.only(attackers).content, self._plan.device, self._buffers)
        contents, own = received(honest, replies, ignore), None
        if self._poisons:
            trained = self._updates(request, received(requests.only(attackers), replies, ignore))
            # One whose training failed or overflowed keeps that answer, for the strategy to report.
            attackers, own = trained.nodes, trained.matrices[0].clone()
        seen = self._updates(request, contents)
        forged: list[Any] = self._forge(request, seen, attackers, own)
        if not requests.holds_tensors:  # they copy an honest client's metrics
            first: Any = contents[seen.nodes[0]] if seen.nodes else {}
            metrics = next((r for r in first.values() if isinstance(r, MetricRecord)), None)
            forged = [request.reply(parts, metrics) for parts in forged]
        return Replies(requests, replies.answers | dict(zip(attackers, forged, strict=True)))

    def _updates(self, request: Request, contents: Contents) -> Updates:
        arrays, relative = arrays_in(contents, ignore), not request.wants_gradient
        return self._screen(arrays, request.layout, request.model, ignore, relative=relative)

    def _forge(
        self, request: Request, seen: Updates, attackers: list[int], own: Tensor | None
    ) -> list[Parts]:
        reference = self._trusted_update() if self._colluders.attack.adaptive else None
        if seen.nodes and (reference is None or all_finite(reference)):
            buffers = seen.median_buffers(request.model)
            crafted = self._colluders.collude(
                seen.matrices[0],
                round=request.round,
                count=len(attackers),
                ids=seen.nodes,
                attacker_ids=attackers,
                own=own,
                layout=request.layout,
                model=request.model[0],
                reference=reference,
            )
        else:  # there is nothing to craft from, or the server will take no step
            buffers = request.model[1:]
            crafted = torch.zeros_like(request.model[0]).expand(len(attackers), -1)
        answers: Any = request.answer_for(crafted)
        if self._spare is not None and request.layout is self._plan.layout:
            # The first rows, whichever attackers were sampled: colluders keep no momentum there.
            self._spare[: len(attackers)].copy_(answers)
            answers = self._spare_rows[: len(attackers)]
        return [(answer, *buffers) for answer in answers]
