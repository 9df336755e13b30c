"""A rule that asks for a trusted update."""

import torch

import fl_robust


@fl_robust.register_rule("by_cosine", min_n=lambda f: 1)
def by_cosine(x, f, reference):
    """Rescale the updates to the trusted one, and weigh each by its cosine with it."""
    trust = torch.cosine_similarity(x, reference[None]).relu()
    weights = trust / trust.sum().clamp(min=1e-12)
    return weights @ torch.nn.functional.normalize(x) * reference.norm(), weights
