"""A pipeline of pre-aggregators and one rule, with its f, its seed and its state."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor

from fl_robust.arrays import as_tensor, copy_like, like_input
from fl_robust.errors import InputError, unknown
from fl_robust.layout import Layout, all_finite
from fl_robust.memory import require_memory, square_bytes
from fl_robust.primitives import matrix_for
from fl_robust.rows import Aggregate, Rows
from fl_robust.rules.coordinate import ThinRound  # its package registers the built-in stages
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

_FEW_ROWS = 2000  # up to here the n x n matrices are too small to be worth a memory check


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
    """Raise `InputError` unless there is one client id for each of the n rows."""
    if ids is not None and len(ids) != n:
        raise InputError(f"There are {len(ids)} ids for {n} rows. Give one id a row.")


class Aggregator(Stateful):
    """Pre-aggregators, then a rule: `Aggregator(NNM(), TrimmedMean(), f=5)`.

    With at most f Byzantine rows, a robust pipeline's result is finite. With more, it may not be.
    A `seed` of None acts as 0, except that a strategy replaces it with a secret one.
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
        self.uses_geometry = any(stage.uses_geometry for stage in stages)
        self._plans: dict[int, list[tuple[int, int]]] = {}
        self._guarantees: dict[int, bool] = {}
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

    @np.errstate(all="ignore")  # infinite distances are expected
    def aggregate(
        self,
        x: Tensor | Rows,
        *,
        round: int | None = None,
        ids: Sequence[int] | None = None,
        weights: bool = True,
        layout: Layout | None = None,
        model: Tensor | None = None,
        reference: Tensor | None = None,
        advance: bool = True,
    ) -> Aggregate:
        """Aggregate one round's rows and, unless `advance` is false, advance the state.

        `round` seeds the random draws (default: the last round plus one), and `ids` name each row's
        client (default: its position). With `weights=False`, the result's weights may be None.
        `layout`, `model` (the global model's flat trained parameters) and `reference` (a trusted
        update) are required if they are in `needs`, and ignored otherwise.
        """
        rows = x if isinstance(x, Rows) else Rows(matrix_for(x))
        round = self._round if round is None else round
        plan = self._plan(rows.n)
        check_ids(ids, rows.n)
        if rows.n > _FEW_ROWS:
            advice = "Use fewer, or a rule that compares no pairs, such as trimmed_mean alone."
            require_memory(square_bytes(self.stages, rows.n), f"{rows.n:,} rows", advice)
        rows.expect_geometry = self.uses_geometry
        context = Context(self.f, self.seed or 0, round, dict(self._state), weights, ids)
        if self.needs:
            for name, value in (("layout", layout), ("model", model), ("reference", reference)):
                if name in self.needs:
                    setattr(context, name, self._checked_input(name, value, rows.matrix.x))
        for stage in self._before:
            rows = stage.apply(rows, context)
            context.stage += 1
            context.f = plan[context.stage][1]
        result = self._rule.apply(rows, context)
        if not isinstance(x, Rows) and result.value.dtype != x.dtype:
            result = Aggregate(like_input(result.value, x), result.weights)
        if advance:
            self._state, self._round = context.state, round + 1
        return result

    def probe(self, x: Tensor | Rows, **options: Any) -> Aggregate:
        """Return what `aggregate` would with the same arguments, and change nothing."""
        return self.aggregate(x, advance=False, **options)

    def for_replies(self, n: int) -> "Aggregator | None":
        """Return this pipeline, the fallback if `n` replies are too few for it, or None to skip."""
        if n < self.quorum:
            return None
        return self if n >= self.min_n else Aggregator(ThinRound(), f=self.f)

    def check(self, n: int) -> None:
        """Raise `InputError` unless the pipeline can aggregate `n` rows."""
        self._plan(n)

    def guaranteed(self, n: int) -> bool:
        """Tell whether any f of `n` rows have bounded influence on the result."""
        if n not in self._guarantees:
            sizes = zip(self.stages, self._plan(n), strict=True)
            holds = (f == self.f and stage.guaranteed(rows, f) for stage, (rows, f) in sizes)
            self._guarantees[n] = all(holds)
        return self._guarantees[n]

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
        if not all_finite(vector):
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
        """Return the (n, f) that each stage from `start` on sees, or [] if one has too few rows."""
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
    """Return the least k >= 0 for which `holds(k)`, given that it holds for all larger k too."""
    low, high = -1, 0
    while not holds(high):
        low, high = high, 2 * high + 1
    while high - low > 1:  # f may be too large for `bisect`, which needs a machine integer
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high
