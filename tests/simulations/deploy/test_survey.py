import numpy as np
import pytest

from fl_robust import InputError
from simulations.data.preprocessing import Column, Input, Preprocessing, Scaling, Target
from simulations.deploy.survey import merge


def report(*columns, classes=("no", "yes"), **target):
    return Preprocessing(target=Target(name="y", classes=classes, **target), columns=columns)


def age(mean=60.0, std=10.0):
    return Column(name="Age", fill=mean, mean=mean, std=std)


def test_names_are_united_whatever_their_order_and_case():
    reports = {
        "a": report(age(), Column(name="ward", categories=("ICU", "day")), classes=("no",)),
        "b": report(Column(name="Ward", categories=("icu", "night")), age(), classes=("Yes",)),
    }
    merged, notes = merge(reports, f=0)
    assert [c.categories for c in merged.columns] == [None, ("day", "ICU", "night")]
    assert (merged.target.classes, notes) == (("no", "Yes"), [])


def test_classes_keep_the_order_of_a_site_that_has_them_all():
    reports = {"a": report(age(), classes=("1",)), "b": report(age(), classes=("-1", "1"))}
    assert merge(reports, f=0)[0].target.classes == ("-1", "1")


@pytest.mark.parametrize("lie", [1.7e308, -1.7e308, 1e-308])
def test_one_false_report_skews_nothing_and_adds_no_column(lie):
    reports = {
        "a": report(age(58), classes=None, mean=3, std=2),
        "b": report(age(62), classes=None, mean=4, std=2),
        "c": report(age(lie, abs(lie)), Column(name="odd"), classes=None, mean=lie, std=abs(lie)),
    }
    merged, notes = merge(reports, f=1)
    (column,) = merged.columns
    assert 58 <= column.mean <= 62 and 58 <= column.fill <= 62 and 10 <= column.std <= 11
    assert 3 <= merged.target.mean <= 4 and 2 <= merged.target.std <= 2.3
    assert notes == ["odd: left out, with values only at c"]


def images(shape=(2, 8, 8), **numbers):
    return Preprocessing(target=Target(classes=("0", "1")), scaling=Scaling(shape=shape, **numbers))


def test_arrays_are_scaled_by_channel():
    reports = {"a": images(mean=(1, 5), std=(1, 2)), "b": images(mean=(1, 5), std=(1, 2))}
    scaling = merge(reports | {"c": images()}, f=1)[0].scaling
    np.testing.assert_allclose([scaling.mean, scaling.std], [(1, 5), (1, 2)])


@pytest.mark.parametrize(
    ("usual", "odd", "words"),
    [
        (report(age()), report(Column(name="age", categories=("old",))), "column Age holds words"),
        (report(age()), report(age(), classes=None), "Set task"),
        (report(age()), images(), "but at a, b a table"),
        (images(), images((2, 9, 9)), r"\(2, 9, 9\)"),
        (images(), images(mean=(1, 2, 3)), "statistics"),
        (report(age()), report(age(), classes=tuple(map(str, range(2000)))), "2,000 classes"),
    ],
)
def test_what_cannot_be_reconciled_names_the_site(usual, odd, words):
    with pytest.raises(InputError, match=words) as caught:
        merge({"a": usual, "b": usual, "odd one": odd}, f=1)
    assert "odd one" in str(caught.value)


def test_a_column_that_names_the_site_is_pointed_out():
    reports = {site: report(age(), Column(name="place", categories=(site,))) for site in "abc"}
    (note,) = merge(reports, f=1)[1]
    assert note.startswith("place: one value a site")


@pytest.mark.parametrize("lie", [{"indices": True}, {"keep": (0,)}, {"mean": (0.0, 0.0, 0.0)}])
def test_one_site_cannot_change_how_the_others_read_an_input(lie):
    def site(**fields):
        inputs = {"age": Input(shape=(2,), **fields)}
        return Preprocessing(target=Target(classes=("no", "yes")), inputs=inputs)

    with pytest.raises(InputError, match="At a, its data holds samples that their statistics"):
        merge({"a": site(**lie), "b": site(), "c": site()}, f=1)
