"""Honest and Byzantine Flower clients."""

from clients.app import Client, make_client_app
from clients.byzantine import (
    ALIEClient,
    BitFlipClient,
    BlendedClient,
    ByzantineClient,
    DisguisedClient,
    FangClient,
    FOEClient,
    GaussianClient,
    IPMClient,
    LabelFlipClient,
    MedianCopyClient,
    MimicClient,
    MinMaxClient,
    MinSumClient,
    MirrorClient,
    NoisyClient,
    NonFiniteClient,
    OptimalALIEClient,
    OptimalFOEClient,
    SignFlipClient,
    SleeperClient,
)
from clients.honest import HonestClient, Training
from clients.learner import Learner
from clients.mod import byzantine_mod

__all__ = [
    "ALIEClient",
    "BitFlipClient",
    "BlendedClient",
    "ByzantineClient",
    "Client",
    "DisguisedClient",
    "FOEClient",
    "FangClient",
    "GaussianClient",
    "HonestClient",
    "IPMClient",
    "LabelFlipClient",
    "Learner",
    "MedianCopyClient",
    "MimicClient",
    "MinMaxClient",
    "MinSumClient",
    "MirrorClient",
    "NoisyClient",
    "NonFiniteClient",
    "OptimalALIEClient",
    "OptimalFOEClient",
    "SignFlipClient",
    "SleeperClient",
    "Training",
    "byzantine_mod",
    "make_client_app",
]
