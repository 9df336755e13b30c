"""Grids that stand between the strategy and the clients: the adversary, and a lossy network."""

from collections.abc import Iterable
from typing import Any, cast

import torch
from flwr.app import Message, MessageType
from torch import Tensor

from clients import ByzantineClient
from clients.request import Request, Task, config_in
from fl_robust import wire
from fl_robust.layout import Layout, Parts
from fl_robust.seeding import stream
from simulations.engines.local import Direct
from strategies.exchange import ExchangeGrid
from strategies.screen import Answers, Screen, Updates, answered, arrays_in, attribute


class _Wrapper(ExchangeGrid):
    def __init__(self, grid: ExchangeGrid, honest: int) -> None:
        super().__init__()
        self._grid, self._honest = grid, honest
        self._direct = cast(Direct, grid)

    def get_node_ids(self) -> Iterable[int]:
        return self._grid.get_node_ids()


class Adversary(_Wrapper):
    """Asks the honest nodes first, shows their updates to the colluders, and answers for those.

    The nodes from `honest` on are Byzantine. No update leaves this process. Where the engine
    keeps the clients' updates as the `rows` of one matrix, the crafted ones join them there.
    """

    def __init__(
        self,
        grid: ExchangeGrid,
        honest: int,
        colluders: ByzantineClient,
        layout: Layout,
        rows: Tensor | None = None,
    ) -> None:
        super().__init__(grid, honest)
        self.colluders, self._rows = colluders, rows
        self._places = None if rows is None else rows.unbind()
        self._screen = Screen(layout)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        passed, held = {}, []
        for message in messages:
            node = message.metadata.dst_node_id
            if node >= self._honest and message.metadata.message_type == MessageType.TRAIN:
                held.append(message)
            else:
                passed[node] = message
        replies = list(self._grid.send_and_receive(passed.values(), timeout=timeout))
        if not held or self.colluders.attack.is_silent(config_in(held[0])[wire.ROUND]):
            return replies
        return replies + self._answer(held, passed, replies)

    def ask(self, task: Task, nodes: list[int]) -> Answers:
        passed = [node for node in nodes if node < self._honest]
        answers = self._direct.ask(task, passed)
        held = [node for node in nodes if node >= self._honest]
        if held and not self.colluders.attack.is_silent(task.round):
            rows, relative = answered(passed, answers, _ignore), not task.wants_gradient
            seen = self._screen.of_parts(rows, task.model, _ignore, relative=relative)
            answers.update(zip(held, self._forge(task, seen, held), strict=True))
        return answers

    def _answer(
        self, held: list[Message], asked: dict[int, Message], replies: list[Message]
    ) -> list[Message]:
        device = None if self._rows is None else self._rows.device
        request = Request.read(held[0], device, self._screen.layout.buffers)
        contents = attribute(asked, replies, _ignore)
        records = arrays_in(contents, _ignore)
        seen = self._screen(records, request.model, _ignore, relative=not request.wants_gradient)
        forged = self._forge(request, seen, [message.metadata.dst_node_id for message in held])
        metrics: Any = contents[seen.nodes[0]].get(wire.METRICS) if seen.nodes else None
        return [
            request.reply(parts, metrics, to=message)
            for message, parts in zip(held, forged, strict=True)
        ]

    def _forge(self, task: Task, seen: Updates, nodes: list[int]) -> list[Parts]:
        if seen.nodes:
            buffers = seen.median_buffers(task.model)
            crafted = self.colluders.collude(
                seen.matrices[0], round=task.round, count=len(nodes), ids=seen.nodes
            )
        else:
            buffers = task.model[1:]
            crafted = torch.zeros_like(task.model[0]).expand(len(nodes), -1)
        answers = task.answer_for(crafted)
        if self._rows is None or self._places is None:
            return [(answer, *buffers) for answer in answers]
        # Successive rows, whichever nodes were sampled: colluders keep no momentum there.
        places = slice(self._honest, self._honest + len(nodes))
        self._rows[places] = answers
        return [(answer, *buffers) for answer in self._places[places]]


def _ignore(node: int, kind: str, reason: str) -> None:
    """The strategy will report what is wrong with a reply."""


class Dropouts(_Wrapper):
    """Loses each training request to an honest node with probability `rate`."""

    def __init__(self, grid: ExchangeGrid, honest: int, rate: float, seed: int) -> None:
        super().__init__(grid, honest)
        self._rate, self._seed = rate, seed

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        messages = list(messages)
        if messages and messages[0].metadata.message_type == MessageType.TRAIN:
            silent = self._silent(config_in(messages[0])[wire.ROUND])
            messages = [m for m in messages if m.metadata.dst_node_id not in silent]
        return self._grid.send_and_receive(messages, timeout=timeout)

    def ask(self, task: Task, nodes: list[int]) -> Answers:
        silent = self._silent(task.round)
        return self._direct.ask(task, [node for node in nodes if node not in silent])

    def _silent(self, round_: object) -> set[int]:
        draws = stream(self._seed, "dropouts", str(round_)).random(self._honest)
        return set((draws < self._rate).nonzero()[0].tolist())
