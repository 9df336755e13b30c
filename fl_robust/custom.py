"""Decorators that turn a user's function into a rule, an LS criterion or an attack."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from fl_robust.arrays import Floats, returned_tensor
from fl_robust.attacks.base import ATTACKS, Attack, View
from fl_robust.credit import infer_weights
from fl_robust.errors import InputError
from fl_robust.rows import Aggregate, Rows
from fl_robust.rules.scalarization import LinearScalarization
from fl_robust.spec import Registry
from fl_robust.stages import NEEDS, PRE_AGGREGATORS, RULES, Context, Rule, checked_state, named

F = TypeVar("F", bound=Callable[..., Any])

# A function asks for these by naming them as parameters without a default.
_CONTEXT = (*NEEDS, "state", "ids", "generator")


def register_rule(
    name: str, *, min_n: Callable[[int], int] | None = None, robust: bool = False
) -> Callable[[F], F]:
    """Name `function(x, f, **options)` as a rule. It gets its own copy of the (n, d) tensor.

    It returns the (d,) result, or a pair of that and the n rows' weights, which are otherwise
    inferred from the result. `min_n(f)` is the fewest rows that it accepts: 2f + 1 by default.
    `robust` claims that any f rows have bounded influence.

    A parameter without a default that has one of these names is filled in, and is no option:

    - `layout`, `model`, `reference`: as the caller passed them. The two vectors are copies.
    - `state`: a dict of tensors, empty at first. What the function leaves in it is kept for the
      next round and is checkpointed.
    - `ids`: a list with each row's client.
    - `generator`: a numpy generator, seeded by the aggregator's seed and the round.
    """

    class FunctionRule(_UserFunction, Rule):
        def min_n(self, f: int) -> int:
            return 2 * f + 1 if min_n is None else min_n(f)

        def guaranteed(self, n: int, f: int) -> bool:
            return robust or not f

        def apply(self, rows: Rows, context: Context) -> Aggregate:
            x = rows.copy()
            result = self.call_in(context, x)
            if isinstance(result, tuple) and hasattr(result, "indices"):
                raise InputError(f"{self.name} returned torch's (values, indices). Return .values.")
            value, weights = result if isinstance(result, tuple) else (result, None)
            value = returned_tensor(self.name, value, x, x.shape[1:]).to(x.dtype, copy=True)
            if weights is not None:
                return Aggregate(value, rows.traced(self.per_row(weights, x)))
            del x, result
            weights = rows.traced(infer_weights(rows, value)) if context.weights else None
            return Aggregate(value, weights)

    return _decorator(RULES, name, FunctionRule)


def register_criterion(name: str, *, robust: bool = False) -> Callable[[F], F]:
    """Name `function(x, f, **options)` as the criterion of a linear scalarization rule.

    It returns each row's C_i >= 0, where less is better, and the n-f least are trusted; or it
    returns that and the trusted rows, as indices or a mask. A row that is not finite gets no
    weight. The rule also takes the options alpha_t, alpha_b and floor. `robust`, and the
    parameters that are filled in, are as for `register_rule`.
    """

    class FunctionCriterion(_UserFunction, LinearScalarization):
        def guaranteed(self, n: int, f: int) -> bool:
            return robust or not f

        def assess(self, rows: Rows, context: Context) -> tuple[Floats, np.ndarray]:
            x = rows.copy()
            result = self.call_in(context, x)
            scores, trusted = result if isinstance(result, tuple) else (result, None)
            scores = np.fmin(self.per_row(scores, x), np.inf)
            scores[np.isinf(rows.norms())] = np.inf
            if scores.min() < 0:
                raise InputError(f"{self.name} returned a negative criterion. Return 0 or more.")
            if trusted is None:
                return scores, self.trusted(scores, context.f)
            return scores, torch.as_tensor(trusted).numpy(force=True)

    return _decorator(RULES, name, FunctionCriterion)


def register_attack(name: str, *, omniscient: bool = True) -> Callable[[F], F]:
    """Name `function(honest, f, **options)` as an attack. It gets its own copy of the tensor.

    It returns a (d,) vector for all f attackers to send, or an (f, d) matrix. Without
    `omniscient`, `honest` holds the attacker's own update alone. It may ask for the same
    parameters as a rule.
    """

    class FunctionAttack(_UserFunction, Attack):
        def forge(self, view: View) -> Tensor:
            asked = {key: getattr(view, key) for key in self._asked}
            if "generator" in asked:
                asked["generator"] = view.generator()
            return self.call(view.honest.x.clone(), view.count, **asked)

    FunctionAttack.omniscient = omniscient
    return _decorator(ATTACKS, name, FunctionAttack)


class _UserFunction:
    """Calls a user's function with its options, and checks what comes back."""

    name: Any
    _function: Callable[..., Any]
    _options: list[str]
    _asked: list[str]  # the parameters that come from the context

    def call(self, x: Tensor, f: int, **asked: Any) -> Any:
        return self._function(x, f, **asked, **{key: getattr(self, key) for key in self._options})

    def call_in(self, context: Context, x: Tensor) -> Any:
        """Call a rule or criterion with what it asks of the context, and keep its new state."""
        asked = {key: getattr(context, key) for key in self._asked if key in NEEDS}
        if "generator" in self._asked:
            asked["generator"] = context.generator()
        if "ids" in self._asked:
            asked["ids"] = list(range(len(x)) if context.ids is None else context.ids)
            if context.places is not None or len(asked["ids"]) != len(x):
                raise InputError(
                    f"{self.name} takes ids, but an earlier stage has regrouped the clients' "
                    "rows. Remove that stage, such as bucketing."
                )
        if "state" in self._asked:
            prefix = f"{context.stage}."
            asked["state"] = {
                key.removeprefix(prefix): context.state.pop(key).to(x.device, copy=True)
                for key in list(context.state)
                if key.startswith(prefix)
            }
        result = self.call(x, context.f, **asked)
        for key, value in checked_state(self.name, asked.get("state", {})).items():
            context.remember(key, value)
        return result

    def per_row(self, result: Any, x: Tensor) -> Floats:
        what = f"{self.name}, for its value per row,"
        return returned_tensor(what, result, x, x.shape[:1]).double().numpy(force=True)


def _decorator(registry: Registry, name: str, base: type) -> Callable[[F], F]:
    def add(function: F) -> F:
        if registry is RULES and name.lower() in PRE_AGGREGATORS:
            raise InputError(f"The name {name!r} is taken by a pre-aggregator. Choose another.")
        parameters = list(inspect.signature(function, eval_str=True).parameters.values())
        options = parameters[2:]
        if len(parameters) < 2 or any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in options):
            raise InputError(f"{name} must take (x, f), and then only options with names.")
        asked = [p.name for p in options if p.name in _CONTEXT and p.default is p.empty]
        options = [p for p in options if p.name not in asked]
        if taken := [option.name for option in options if hasattr(base, option.name)]:
            raise InputError(f"{name} cannot have an option named {taken[0]}. Rename it.")
        namespace: dict[str, Any] = {"_function": staticmethod(function), "_asked": asked}
        namespace |= {p.name: p.default for p in options if p.default is not p.empty}
        if asked:
            namespace["needs"] = frozenset(asked).intersection(NEEDS)
        cls = dataclasses.make_dataclass(
            function.__name__,
            [(option.name, option.annotation) for option in options],
            bases=(base,),
            namespace=namespace | {"_options": [option.name for option in options]},
            frozen=registry is RULES,
            kw_only=True,
        )
        cls.__module__, cls.__qualname__ = function.__module__, function.__qualname__
        cls.__doc__ = function.__doc__ or f"Defined in {function.__module__}."
        named(registry, name)(cls)
        return function

    return add
