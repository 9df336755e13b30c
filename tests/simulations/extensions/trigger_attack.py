"""An attack that poisons its data, crafts from the honest updates, and brings a metric."""

import fl_robust


def stamped(x):
    x = x.clone()
    x[..., :, 0] = 3.0
    return x


@fl_robust.named(fl_robust.ATTACKS, "stripe")
class Stripe(fl_robust.Attack):
    def poison(self, x, y, classes):
        return stamped(x), y * 0

    def forge(self, view):
        """Hide the poisoned update behind the honest mean."""
        return view.mean() + 2 * view.own

    @fl_robust.metric(higher=False, share=True)
    def stripe_success(self, predict, x, y):
        return (predict(stamped(x[y != 0])).argmax(1) == 0).double().mean()
