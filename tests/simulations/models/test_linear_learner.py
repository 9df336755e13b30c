import pytest
import torch

from clients import Learner
from clients.batches import Batch, Epoch
from fl_robust import InputError
from fl_robust.layout import Layout
from simulations.experiment.plan import Plan
from simulations.models import FlatLinear
from simulations.models.linear_learner import LinearLearner
from tests.simulations.runs import small


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize(
    "keys",
    [{}, {"model": "logreg(bias=false)"}, {"model": "linear", "task": "regression"}],
    ids=["logistic", "no bias", "least squares"],
)
def test_the_closed_form_is_autograds_gradient(keys, rows, tmp_path):
    (data := tmp_path / "rows.svm").write_text(
        "".join(f"{i % 3} 1:{i / 9} 2:{i % 4}\n" for i in range(60))
    )
    plan = Plan.of(small(data=str(data), dtype="float64", **keys))
    assert isinstance(plan.learner, LinearLearner)
    batch = plan.data.x_train[:rows], plan.data.y_train[:rows]
    for seed in range(2):
        generator = torch.Generator().manual_seed(seed)
        model = (torch.randn(plan.layout.sizes[0], dtype=torch.float64, generator=generator),)
        ours, theirs = (
            learner.gradient(plan.layout, model, *batch, seed=0, weight_decay=0.1)
            for learner in (plan.learner, Learner(plan.learner.model, plan.learner.loss))
        )
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("width", "outputs"), [(1, 2), (16, 5), (43, 7), (100, 11)])
def test_a_batch_is_read_in_place_at_any_shape(width, outputs, dtype):
    torch.manual_seed(0)
    module = FlatLinear(width, outputs, dtype=dtype)
    layout, learners = Layout.of_module(module), (LinearLearner(module), Learner(module))
    model = layout.pack(module.state_dict())
    x, y = torch.randn(90, width, dtype=dtype), torch.randint(outputs, (90,))
    batch = Batch(Epoch(0, x, y, torch.randperm(90)), slice(7, 78), ())
    torch.testing.assert_close(*(e.batch_gradient(layout, model, batch, 0.1) for e in learners))
    torch.testing.assert_close(*(e.predict(layout, model, x[::7]) for e in learners))


@pytest.mark.parametrize(("width", "outputs", "columns"), [(5, 3, 4), (4, 6, 4), (4, 3, 5)])
def test_parameters_or_rows_of_another_shape_are_refused(width, outputs, columns):
    learner, other = LinearLearner(FlatLinear(4, 3)), FlatLinear(width, outputs)
    layout = Layout.of_module(other)
    model, x, y = layout.pack(other.state_dict()), torch.ones(2, columns), torch.arange(2)
    with pytest.raises(InputError, match="cannot take"):
        learner.gradient(layout, model, x, y, seed=0, weight_decay=0)
    with pytest.raises(InputError, match="cannot take"):
        learner.predict(layout, model, x)
