import pytest
import torch
from torch import nn

from clients.learner import predicted_classes
from fl_robust.errors import InputError
from simulations.config import DataSettings
from simulations.data.dataset import Data
from simulations.models import MODELS, build_loss, build_metrics, build_model


def shaped(*shape, classes=10, dtype=torch.float32, **more):
    x = torch.randn(4, *shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    y = torch.arange(4) % classes if classes else torch.arange(4.0)
    return Data(x, y, x, y, classes, **more)


def build(model, data, **more):
    return build_model(DataSettings(model=model, **more), data)


@pytest.fixture
def own(tmp_path):
    def reference(source):
        path = tmp_path / f"own{len(list(tmp_path.iterdir()))}.py"
        path.write_text(f"import torch\nfrom torch import nn\n{source}")
        return f"{path}:it"

    return reference


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("shape", "dtype"), [((1, 8, 8), "bfloat16"), ((3, 17, 33), "float32")])
def test_every_parameter_of_every_model_gets_a_gradient(name, shape, dtype):
    data = shaped(*shape, dtype=getattr(torch, dtype))
    model = build(name, data, dtype=dtype)
    build_loss(DataSettings(), data)(model(data.x_train), data.y_train).backward()
    assert all(p.is_contiguous() and p.grad.abs().sum() > 0 for p in model.parameters())


@pytest.mark.parametrize(
    ("spec", "shape", "size"),
    [
        ("logreg", (1, 28, 28), 7850),
        ("linear(bias=false)", (6,), 60),
        ("lenet5", (3, 32, 32), 62006),
        ("vgg11", (3, 32, 32), 9225610),
        ("resnet18", (1, 28, 28), 11181642),
    ],
)
def test_the_models_have_their_usual_sizes(spec, shape, size):
    assert sum(p.numel() for p in build(spec, shaped(*shape)).parameters()) == size


def test_the_cnn_is_the_textbook_one():
    data = shaped(1, 28, 28)
    ours = build("cnn(hidden=500)", data)
    block = nn.ReLU(), nn.MaxPool2d(2)
    head = nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, 10)
    plain = nn.Sequential(nn.Conv2d(1, 20, 5), *block, nn.Conv2d(20, 50, 5), *block, *head)
    plain.load_state_dict(dict(zip(plain.state_dict(), ours.state_dict().values(), strict=True)))
    gradients = [
        torch.autograd.grad(model(data.x_train).square().sum(), list(model.parameters()))
        for model in (ours, plain)
    ]
    torch.testing.assert_close(*gradients)


def test_the_seed_alone_fixes_the_weights(own):
    lazy = own("noise = torch.rand(3)\nit = lambda: nn.LazyLinear(10)")
    for model in "linear", lazy:
        state = torch.get_rng_state()
        one, again, other = (build(model, shaped(5), seed=seed).weight for seed in (1, 1, 2))
        assert torch.equal(one, again)
        assert not torch.equal(one, other)
        assert torch.equal(torch.get_rng_state(), state)


def test_a_function_is_offered_the_sizes_and_the_check_leaves_no_trace(own):
    source = "it = lambda in_features, num_classes, width=1: nn.Sequential(\n"
    source += "nn.Linear(in_features, width), nn.BatchNorm1d(width), nn.Linear(width, num_classes))"
    model = build(own(source) + "(width=7)", shaped(5, classes=3))
    assert (model[0].weight.shape, model[2].weight.shape) == ((7, 5), (3, 7))
    assert (model.training, model[1].num_batches_tracked) == (True, 0)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("it = lambda: 3", "returned int"),
        ("it = lambda: nn.Linear(6, 2)", r"batch of shape \(2, 5\)"),
        ("it = lambda: nn.Sequential(nn.Linear(5, 2), nn.Flatten(0))", "2 logits"),
        ("it = lambda: nn.Sequential(nn.Linear(5, 1), nn.Sigmoid(), nn.Flatten(0))", "sigmoid"),
        ("it = lambda: nn.Linear(5, 2).requires_grad_(False)", "no parameter to train"),
        ("it = lambda: nn.GRU(5, 2)", "returns tuple"),
        ("it = lambda size: None", "may take input_shape.*'size'"),
    ],
)
def test_a_users_model_that_does_not_fit_is_refused(own, source, message):
    with pytest.raises(InputError, match=message):
        build(own(source), shaped(5, classes=2))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("cnn", "needs images"),
        ("resnet18", "needs images"),
        ("resnet_18", "Did you mean 'resnet18'"),
        ("resnet18(weights=DEFAULT)", "untrained"),
        ("net.py", r"net\.py:build"),
        ("mlp(hidden=0)", "1 or more"),
        ("mlp(hidden=10000000, layers=2)", "100,000,170,000,010 parameters.*GB"),
    ],
)
def test_a_name_that_does_not_fit_is_refused(model, message):
    with pytest.raises(InputError, match=message):
        build(model, shaped(5))


def test_regression_outputs_never_broadcast_and_the_metric_has_the_targets_units(own):
    data = shaped(5, classes=None, target_mean=100.0, target_std=10.0)
    outputs = data.y_train[:, None] + 2
    distance = own("it = lambda out, y: (out - y).abs().mean()")
    assert build_loss(DataSettings(), data)(outputs, data.y_train) == 2
    assert build_loss(DataSettings(loss=distance), data)(outputs, data.y_train) == 2
    assert build_loss(DataSettings(loss=own("it = nn.MSELoss")), data)(outputs, data.y_train) == 4
    assert build_metrics(DataSettings(metric=distance), data)[0][1](outputs, data.y_train) == 20


def test_one_logit_serves_two_classes(own):
    data = shaped(1, classes=2)
    one, two = data.x_train, torch.cat([0 * data.x_train, data.x_train], dim=1)
    assert torch.equal(predicted_classes(one), predicted_classes(two))
    for loss in None, own("it = nn.BCEWithLogitsLoss"):
        found = build_loss(DataSettings(loss=loss), data)(one, data.y_train)
        torch.testing.assert_close(found, nn.functional.cross_entropy(two, data.y_train))
