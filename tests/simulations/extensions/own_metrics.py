"""Metrics of the user's."""

import fl_robust


def errors(outputs, labels):
    return (outputs.argmax(1) != labels).sum()


@fl_robust.metric(higher=True, share=True)
def top(outputs, labels, k=2):
    return (outputs.topk(k).indices == labels[:, None]).any(1).double().mean()
