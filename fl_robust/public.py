"""The names that `fl_robust` exports. Importing them fills the registries."""

from fl_robust.aggregator import Aggregator, make_aggregator
from fl_robust.attacks.base import ATTACKS, Attack, View, make_attack
from fl_robust.attacks.bounded import MinMax, MinSum
from fl_robust.attacks.evasive import Blended, Disguised, Mirror, Noisy, Sleeper
from fl_robust.attacks.local import BitFlip, Gaussian, LabelFlip, NonFinite, Silent
from fl_robust.attacks.mimic import Mimic
from fl_robust.attacks.optimal import OptimalALIE, OptimalFOE
from fl_robust.attacks.statistical import ALIE, FOE, IPM, Fang, MedianCopy, SignFlip
from fl_robust.custom import register_attack, register_criterion, register_rule
from fl_robust.errors import InputError
from fl_robust.layout import Layout
from fl_robust.metrics import metric
from fl_robust.preaggregators import ARC, NNM, Bucketing, Clipping
from fl_robust.rows import Aggregate, Rows
from fl_robust.rules.adaptive import AdaptiveLS
from fl_robust.rules.coordinate import Meamed, Mean, Median, TrimmedMean
from fl_robust.rules.iterative import CAF, CenteredClipping, GeometricMedian
from fl_robust.rules.scalarization import ALS, CMLS, MKLS, LinearScalarization
from fl_robust.rules.selection import Aksel, Krum, MoNNA, MultiKrum
from fl_robust.rules.subsets import MDA, SMEA, Bulyan
from fl_robust.stages import PRE_AGGREGATORS, RULES, Context, PreAggregator, Rule, named

__all__ = [
    "ALIE",
    "ALS",
    "ARC",
    "ATTACKS",
    "CAF",
    "CMLS",
    "FOE",
    "IPM",
    "MDA",
    "MKLS",
    "NNM",
    "PRE_AGGREGATORS",
    "RULES",
    "SMEA",
    "AdaptiveLS",
    "Aggregate",
    "Aggregator",
    "Aksel",
    "Attack",
    "BitFlip",
    "Blended",
    "Bucketing",
    "Bulyan",
    "CenteredClipping",
    "Clipping",
    "Context",
    "Disguised",
    "Fang",
    "Gaussian",
    "GeometricMedian",
    "InputError",
    "Krum",
    "LabelFlip",
    "Layout",
    "LinearScalarization",
    "Meamed",
    "Mean",
    "Median",
    "MedianCopy",
    "Mimic",
    "MinMax",
    "MinSum",
    "Mirror",
    "MoNNA",
    "MultiKrum",
    "Noisy",
    "NonFinite",
    "OptimalALIE",
    "OptimalFOE",
    "PreAggregator",
    "Rows",
    "Rule",
    "SignFlip",
    "Silent",
    "Sleeper",
    "TrimmedMean",
    "View",
    "make_aggregator",
    "make_attack",
    "metric",
    "named",
    "register_attack",
    "register_criterion",
    "register_rule",
]
