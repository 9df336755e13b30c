"""A client mod that draws from numpy's global generator, and keeps state."""

import numpy as np
from flwr.app import Array, MetricRecord


def fading_noise(message, context, call_next, sigma=0.05):
    reply = call_next(message, context)
    seen = context.state.setdefault("seen", MetricRecord({"rounds": 0}))
    seen["rounds"] += 1
    share = (1 + context.node_config["partition-id"]) / context.node_config["num-partitions"]
    arrays = reply.content["arrays"]
    for name, array in arrays.items():
        noise = np.random.normal(0, sigma * share / seen["rounds"], array.shape)
        arrays[name] = Array((array.numpy() + noise).astype(array.dtype))
    return reply
