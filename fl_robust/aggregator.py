"""A pipeline of pre-aggregators and one rule, with its f, its seed and its state."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor

from fl_robust.arrays import as_tensor, copy_like, like_input
from fl_robust.errors import InputError, unknown
from fl_robust.layout import Layout
from fl_robust.memory import require_memory, square_bytes
from fl_robust.primitives import matrix_for
from fl_robust.rows import Aggregate, Rows
from fl_robust.rules.thin import ThinRound  # its package registers the built-in stages
from fl_robust.spec import parse_spec
from fl_robust.stages import (
    NEEDS,
    PRE_AGGREGATORS,
    RULES,
    Context,
    PreAggregator,
    Rule,
    Stage,
    Stateful,
)


def make_aggregator(spec: str, f: int, seed: int | None = None) -> "Aggregator":
    """Build the pipeline that `spec` names, to withstand `f` Byzantine rows.

    >>> aggregate = make_aggregator("nnm+trimmed_mean", f=1)
    >>> aggregate([[1.0, 2.0], [3.0, 4.0], [1e20, float("nan")]])
    array([2., 3.])
    """
    stages: list[Stage] = []
    for call in parse_spec(spec):
        if call.name in RULES:
            stages.append(RULES.build(call))
        elif call.name in PRE_AGGREGATORS:
            stages.append(PRE_AGGREGATORS.build(call))
        else:
            raise unknown("rule or pre-aggregator", call.name, [*RULES, *PRE_AGGREGATORS])
    return Aggregator(*stages, f=f, seed=seed)


def checked_f(f: int) -> int:
    """Return a number of Byzantine clients as an int, or refuse it."""
    if not isinstance(f, Integral) or isinstance(f, bool) or f < 0:
        raise InputError(f"f counts Byzantine clients: give a whole number, 0 or more, not {f!r}.")
    return int(f)


def check_ids(ids: Sequence[int] | None, n: int) -> None:
    """Refuse identities that do not match the rows."""
    if ids is not None and len(ids) != n:
        raise InputError(f"There are {len(ids)} ids for {n} rows. Give one id a row.")


class Aggregator(Stateful):
    """Pre-aggregators, then a rule: `Aggregator(NNM(), TrimmedMean(), f=5)`.

    With at most f bad rows, a robust pipeline's result is finite. With more, it may not be.
    Without a `seed` it draws as with 0, except in a strategy, which gives it a secret one.
    """

    def __init__(self, *stages: Stage, f: int, seed: int | None = None) -> None:
        self.spec = "+".join(map(str, stages))
        before = [stage for stage in stages[:-1] if isinstance(stage, PreAggregator)]
        if not stages or len(before) < len(stages) - 1 or not isinstance(stages[-1], Rule):
            raise InputError(
                f"{self.spec!r} is not a pipeline. Write any pre-aggregators first and exactly "
                "one rule last, as in nnm+trimmed_mean."
            )
        self.stages = stages
        self.f = checked_f(f)
        self.seed = seed
        self.needs = frozenset[str]().union(*(stage.needs for stage in stages))
        if not self.needs <= NEEDS.keys():
            raise InputError(
                f"{self.spec} needs {sorted(self.needs)}. A stage's `needs` must be a set "
                f"of any of {', '.join(map(repr, NEEDS))}."
            )
        self._before, self._rule = before, stages[-1]
        self._uses_geometry = any(stage.uses_geometry for stage in stages)
        self._plans: dict[int, list[tuple[int, int]]] = {}
        self.min_n = _first(lambda n: n > 0 and bool(self._sizes(n, self.f)))
        self.quorum = min(self.f + 1, self.min_n)  # the fewest replies with which a server steps

    def __repr__(self) -> str:
        return f"make_aggregator({self.spec!r}, f={self.f})"

    def __call__(
        self,
        updates: Any,
        *,
        layout: Layout | None = None,
        model: Any = None,
        reference: Any = None,
    ) -> Any:
        """Aggregate an (n, d) array or tensor, or n vectors, into a (d,) one of the same kind."""
        x, restore = as_tensor(updates)
        result = self.aggregate(x, weights=False, layout=layout, model=model, reference=reference)
        return restore(result.value)

    def aggregate(
        self,
        x: Tensor,
        *,
        round: int | None = None,
        ids: Sequence[int] | None = None,
        weights: bool = True,
        layout: Layout | None = None,
        model: Tensor | None = None,
        reference: Tensor | None = None,
    ) -> Aggregate:
        """Aggregate one round's rows, and advance the state.

        `round` keys the randomness (default: the one after the last), and `ids` name the rows'
        clients (default: their positions). Without `weights`, the result's may be None.
        `layout`, `model` (the global model's flat trained parameters) and `reference` (a trusted
        update) are required if they are in `needs`, and ignored otherwise.
        """
        result, context = self._run(x, round, ids, weights, layout, model, reference)
        self._state, self._round = context.state, context.round + 1
        return result

    def probe(
        self,
        x: Tensor | Rows,
        *,
        round: int | None = None,
        ids: Sequence[int] | None = None,
        weights: bool = True,
        layout: Layout | None = None,
        model: Tensor | None = None,
        reference: Tensor | None = None,
    ) -> Aggregate:
        """Return what `aggregate` would, and change nothing."""
        return self._run(x, round, ids, weights, layout, model, reference)[0]

    def for_replies(self, n: int) -> "Aggregator | None":
        """Return what a server runs on `n` replies: this pipeline, its stand-in, or nothing."""
        if n < self.quorum:
            return None
        return self if n >= self.min_n else Aggregator(ThinRound(), f=self.f)

    def check(self, n: int) -> None:
        """Raise `InputError` unless the pipeline can aggregate `n` rows."""
        self._plan(n)

    def guaranteed(self, n: int) -> bool:
        """Tell whether any f of `n` rows have bounded influence on the result."""
        sizes = zip(self.stages, self._plan(n), strict=True)
        return all(f == self.f and stage.guaranteed(rows, f) for stage, (rows, f) in sizes)

    @np.errstate(all="ignore")  # infinite distances are expected
    def _run(
        self,
        x: Tensor | Rows,
        round: int | None,
        ids: Sequence[int] | None,
        weights: bool,
        *inputs: Any,
    ) -> tuple[Aggregate, Context]:
        rows = x if isinstance(x, Rows) else Rows(matrix_for(x))
        round = self._round if round is None else round
        plan = self._plan(rows.n)
        check_ids(ids, rows.n)
        if rows.n > 2000:  # fewer need so little that asking would cost more
            advice = "Use fewer, or a rule that compares no pairs, such as trimmed_mean alone."
            require_memory(square_bytes(self.stages, rows.n), f"{rows.n:,} rows", advice)
        rows.expect_geometry = self._uses_geometry
        context = Context(self.f, self.seed or 0, round, dict(self._state), weights, ids)
        if self.needs:
            for name, value in zip(NEEDS, inputs, strict=True):
                if name in self.needs:
                    setattr(context, name, self._checked_input(name, value, rows._matrix.x))
        for stage in self._before:
            rows = stage.apply(rows, context)
            context.stage += 1
            context.f = plan[context.stage][1]
        result = self._rule.apply(rows, context)
        if not isinstance(x, Rows):
            result = Aggregate(like_input(result.value, x), result.weights)
        return result, context

    def _checked_input(self, name: str, value: Any, x: Tensor) -> Layout | Tensor:
        """Return the layout, or a copy of the model or the reference, if it fits the rows of x."""
        if value is None or (name == "layout" and not isinstance(value, Layout)):
            raise InputError(f"{self.spec} needs {NEEDS[name]}. Pass it as {name}=.")
        if name == "layout":
            if value.sizes[0] != x.shape[1]:
                raise InputError(
                    f"layout= has {value.sizes[0]} trained parameters, and the updates have "
                    f"{x.shape[1]}. Pass the layout of the model that they update."
                )
            return value
        vector = copy_like(x, value, name, (x.shape[1],))
        if not vector.isfinite().all():
            raise InputError(
                f"{name}= holds NaN or infinity as {x.dtype}. Pass finite values; "
                "if training has diverged, lower the learning rate."
            )
        return vector

    def _plan(self, n: int) -> list[tuple[int, int]]:
        if n not in self._plans:
            sizes = self._sizes(n, self.f)
            if not sizes:
                raise self._too_few(n)
            for stage, size in zip(self.stages, sizes, strict=True):
                stage.check(*size)
            self._plans[n] = sizes
        return self._plans[n]

    def _sizes(self, n: int, f: int, start: int = 0) -> list[tuple[int, int]]:
        """Return the (n, f) that each stage from `start` on sees, or nothing if one refuses."""
        stage = self.stages[start]
        if n < stage.min_n(f):
            return []
        if not isinstance(stage, PreAggregator):
            return [(n, f)]
        left = stage.output_n(n)
        passed = self._most_f(left, f, start + 1) if stage.lowers_f else f
        rest = [] if passed is None else self._sizes(left, passed, start + 1)
        return [(n, f), *rest] if rest else []

    def _most_f(self, n: int, limit: int, start: int = 0) -> int | None:
        """Return the largest f up to `limit` with which the stages from `start` on take n rows."""
        refused = _first(lambda f: f > limit or not self._sizes(n, f, start))
        return refused - 1 if refused else None

    def _too_few(self, n: int) -> InputError:
        most = self._most_f(n, min(self.f, n))
        fixes = "Add clients" if most is None else f"Add clients, or lower f to {most}"
        if any(stage.output_n(n) < n and not stage.lowers_f for stage in self._before):
            fixes += ", or give up the guarantee with bucketing(strict=false)"
        return InputError(
            f"{self.spec} with f={self.f} needs at least {self.min_n} clients, not {n}. {fixes}."
        )


def _first(holds: Callable[[int], bool]) -> int:
    """Return the least whole number that passes a test which all larger ones pass too."""
    low, high = -1, 0
    while not holds(high):
        low, high = high, 2 * high + 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high
