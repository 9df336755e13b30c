"""Each rule stated as plainly as possible, in float64, sharing no code with the package."""

import itertools
import math

import numpy as np
from numpy.linalg import norm
from scipy.optimize import minimize


def nearest(x, point, count):
    return sorted(range(len(x)), key=lambda i: norm(x[i] - point))[:count]


def lowest(scores, count):
    return sorted(range(len(scores)), key=lambda i: scores[i])[:count]


def scores(x, neighbours):
    return np.array([sum(sorted(((x - row) ** 2).sum(1))[1 : neighbours + 1]) for row in x])


def clip(vector, radius):
    return vector if norm(vector) <= radius else vector * radius / norm(vector)


def mean(x, f):
    return x.mean(0)


def median(x, f):
    return np.median(x, axis=0)


def trimmed_mean(x, f):
    return np.sort(x, axis=0)[f : len(x) - f].mean(0)


def meamed(x, f):
    return np.array([c[lowest(abs(c - np.median(c)), len(x) - f)].mean() for c in x.T])


def krum(x, f):
    return x[scores(x, len(x) - f - 2).argmin()]


def multi_krum(x, f):
    return x[lowest(scores(x, len(x) - f - 2), len(x) - f)].mean(0)


def aksel(x, f):
    s = norm(x - median(x, f), axis=1) ** 2
    return x[s <= np.median(s)].mean(0)


def monna(x, f):
    return x[nearest(x, x[0], len(x) - f)].mean(0)


def geometric_median(x, f):
    def cost(point):
        gaps = norm(x - point, axis=1)
        return gaps.sum(), ((point - x) / np.maximum(gaps, 1e-300)[:, None]).sum(0)

    found = minimize(cost, x.mean(0), jac=True, options={"gtol": 1e-11}).x
    return min([found, *x], key=lambda point: cost(point)[0])


def centered_clipping(x, f, tau=10, iterations=1, start=None):
    v = median(x, f) if start is None else start
    for _ in range(iterations):
        v = v + np.mean([clip(row - v, tau) for row in x], axis=0)
    return v


def scalarize(x, criterion, trusted, alpha_b=1 / 9):
    weights = np.array([1 if i in trusted else alpha_b for i in range(len(x))], dtype=float)
    weights = weights * (criterion == 0) if (criterion == 0).any() else weights / criterion
    return weights @ x / weights.sum()


def mkls(x, f):
    criterion = scores(x, len(x) - f - 2)
    return scalarize(x, criterion, lowest(criterion, len(x) - f))


def als(x, f):
    criterion = norm(x - median(x, f), axis=1) ** 2
    return scalarize(x, criterion, np.flatnonzero(criterion <= np.median(criterion)))


def cmls(x, f):
    criterion = norm(x - median(x, f), axis=1)
    return scalarize(x, criterion, lowest(criterion, len(x) - f))


def bulyan(x, f):
    left, picked = list(range(len(x))), []
    while len(picked) < len(x) - 2 * f:
        picked.append(left.pop(scores(x[left], max(len(left) - f - 2, 1)).argmin()))
    return meamed(x[sorted(picked)], 2 * f)


def best_subset(x, f, cost):
    subsets = [x[list(s)] for s in itertools.combinations(range(len(x)), len(x) - f)]
    return min(subsets, key=cost).mean(0)


def mda(x, f):
    return best_subset(x, f, lambda rows: max(norm(a - b) for a in rows for b in rows))


def smea(x, f):
    return best_subset(x, f, lambda rows: norm(rows - rows.mean(0), 2))


def caf(x, f):
    w, best, result = np.ones(len(x)), math.inf, x.mean(0)
    while w.sum() > len(x) - 2 * f:
        centre = w @ x / w.sum()
        _, values, vectors = np.linalg.svd((x - centre) * np.sqrt(w / w.sum())[:, None], False)
        if values[0] < best:
            best, result = values[0], centre
        t = ((x - centre) @ vectors[0]) ** 2
        w = np.where(w > 0, w * (1 - t / t[w > 0].max()), 0)
    return result


def adaptive_ls(x, f, alpha_b=0.5, reach=0.9):
    n = len(x)
    if not f:
        return x.mean(0)
    core = x[nearest(x, x[scores(x, n - f - 1).argmin()], n - f)].mean(0)
    order = nearest(x, core, n)
    centre = core - clip(core, 2 * norm(x[order[n - f - 1]] - core))
    y = x - centre
    safe = sorted(norm(y, axis=1))[n - f - 1]
    soft = np.hypot(norm(y, axis=1), 0.17 * safe)
    soft[soft == 0] = 1
    c, short = y @ y.T / np.outer(soft, soft) * (1 - np.eye(n)), 0.17 * safe / soft
    like, size, clash = np.eye(n), np.ones(n), np.zeros(n)
    for i, j in itertools.permutations(range(n), 2):
        a, b = np.delete(c[[i, j]], [i, j], axis=1)
        profile = a @ b / math.sqrt((a @ a + 1e-9) * (b @ b + 1e-9))
        close = max(max(c[i, j] + short[i] * short[j], 0) ** 2, min(profile, 0) ** 150)
        like[i, j] = max(close, max(profile, 0) ** 10)
        size[i] += max(close, max(profile, 0) ** 4)
        clash[i] += min(profile, 0) ** 150
    w = np.ones(n)
    for _ in range(11):
        w = w / (like @ w)
    w = np.max([w, 1 - 2 * f / size, np.clip((size - f) / (n - 2 * f), 0, 1) ** 3], axis=0)
    w = np.minimum(w, 20 * np.mean(sorted(w)[: n - f]))
    w[order[n - f :]] *= max(alpha_b, 1 - np.mean([c[i].min() ** 8 for i in order[n - f :]]))
    w *= 0.125 ** np.minimum(clash, 1)
    lengths = np.minimum(norm(y, axis=1), safe)
    radius = min(safe, reach * np.average(lengths, weights=w * lengths)) if safe else 0
    return centre + np.average([clip(row, radius) for row in y], axis=0, weights=w)


def nnm(x, f):
    return np.array([x[nearest(x, row, len(x) - f)].mean(0) for row in x])


def arc(x, f):
    n = len(x)
    radius = sorted(norm(x, axis=1))[n - 1 - 2 * f * (n - f) // n]
    return np.array([clip(row, radius) for row in x])


def pipeline(spec, x, f):
    for name in spec.split("+"):
        x = globals()[name](np.asarray(x, dtype=float), f)
    return x
