"""A rule that asks for the layout, the global model, and state of its own."""

import torch

import fl_robust


@fl_robust.register_rule("layer_clip")
def layer_clip(x, f, layout, model, state, share=0.5):
    """The median, with each layer's step at most a share of its weights, and smoothed."""
    step = x.median(0).values
    for slot in layout.parameters:
        own, limit = slot.view((step,)), share * slot.view((model,)).norm()
        own *= (limit / own.norm().clamp(min=1e-12)).clamp(max=1)
    state["last"] = (state.get("last", torch.zeros_like(step)) + step) / 2
    return state["last"]
