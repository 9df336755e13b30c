import pytest

from fl_robust.errors import InputError
from fl_robust.spec import Call, Registry, parse_spec


def test_spaces_case_and_bare_words():
    assert parse_spec(" ARC +\nMimic( Target = Entropy )") == [
        Call("arc"),
        Call("mimic", (), {"target": "Entropy"}),
    ]
    assert parse_spec("a(-0.5, 'x+y', on=TRUE)") == [Call("a", (-0.5, "x+y"), {"on": True})]


@pytest.mark.parametrize(
    "text",
    ["", "a+", "a b", "a-b", "a.b", "a(b.c())", "a(**k)", "a(k=1, K=2)", "3", "a(" * 500, "a\0"],
)
def test_what_is_no_spec_is_refused(text):
    with pytest.raises(InputError, match="Cannot read the spec"):
        parse_spec(text)


@pytest.fixture
def things():
    registry = Registry("thing")

    @registry.register("box")
    def box(*, size: int, ratio: float | None = None):
        return size, ratio

    return registry


def test_values_reach_keyword_only_parameters(things):
    assert things.build("BOX(2, ratio=1)") == (2, 1)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("boxx", "Did you mean 'box'"),
        ("box(sise=1)", "Did you mean 'size'"),
        ("box", "needs size"),
        ("box(1.5)", "size must be int"),
        ("box(1, ratio=wide)", "ratio must be"),
        ("box(1, ratio=1e999)", "ratio must be"),
        ("box(1, size=2)", "Too many"),
        ("box(1)+box(2)", "Give one thing"),
    ],
)
def test_mistakes_are_named(things, spec, message):
    with pytest.raises(InputError, match=message):
        things.build(spec)


def test_a_name_cannot_be_taken_over(things):
    with pytest.raises(InputError, match="is taken"):
        things.register("box")(dict)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("9" * 5000, "over 100 digits"),
        ("9" * 400, "over 100 digits"),
        ("0x" + "f" * 5000, "over 100 digits"),
        ("-" * 10_000 + "1", "over 50 levels"),
        ("[" * 100 + "]" * 100, "over 50 levels"),
        ("1)" + "+box(1)" * 5000 + "+box(1", "over 50 levels"),
        ("[" * 1000 + "]" * 1000, "Cannot read"),
    ],
    ids=lambda text: text[:15],
)
def test_a_spec_past_the_limits_is_refused_in_a_short_message(things, value, message):
    with pytest.raises(InputError, match=message) as caught:
        things.build(f"box(1, ratio={value})")
    assert len(str(caught.value)) < 400
