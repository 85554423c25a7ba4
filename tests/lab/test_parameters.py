import enum
import functools
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pytest

import workbench
from workbench import lab
from workbench.lab.parameters import Signature


class Mode(enum.Enum):
    FAST = 1
    EXACT = 2


def everything(
    count: int = 3,
    size: "Annotated[int | None, 'how many']" = None,
    rate: Annotated[float, lab.Range(0, 1)] = 1,
    flag: bool = False,
    kind: Literal["adam", "sgd"] = "adam",
    mode: Mode = Mode.FAST,
    note: str = "",
    text: Path | None = None,
    layers=(1, 2),
    plain=0.5,
    device: str = "auto",
):
    yield {}


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("count", " 1e6 ", 1_000_000),
        ("count", "1_000", 1000),
        ("count", "1,000,000", 1_000_000),
        ("rate", "1,500.5", 1500.5),
        ("count", "18446744073709551615", 2**64 - 1),
        ("count", "0xff", 255),
        ("size", "Auto", None),
        ("size", "7", 7),
        ("rate", "3", 3.0),
        ("flag", "False", False),
        ("flag", "yes", True),
        ("kind", "SGD", "sgd"),
        ("mode", "exact", Mode.EXACT),
        ("note", " 007 ", " 007 "),
        ("text", "~/a b.txt", Path.home() / "a b.txt"),
        ("layers", "3, 4", (3, 4)),
        ("plain", "2", 2.0),
    ],
)
def test_typed_text_takes_the_parameters_type(name, text, value):
    parsed = Signature(everything)[name].parse(text)
    assert (parsed, type(parsed)) == (value, type(value))


@pytest.mark.parametrize(
    ("name", "text", "wanted"),
    [
        ("count", "2.5", "a whole number"),
        ("count", "1,00", "a whole number"),
        ("rate", "1,500", "a number"),
        ("rate", "1e999", "a number"),
        ("count", "", "a whole number"),
        ("count", "1e999999", "a whole number"),
        ("rate", "0,5", "a number"),
        ("rate", "nan", "a number"),
        ("flag", "maybe", "true or false"),
        ("kind", "adamw", "one of adam, sgd"),
        ("layers", "print(1)", "a Python value"),
    ],
)
def test_other_text_is_refused_with_what_fits(name, text, wanted):
    with pytest.raises(ValueError, match=f"{name} must be {wanted}"):
        Signature(everything)[name].parse(text)


def test_values_from_python_are_made_plain():
    given = {"count": np.int64(4), "rate": 2, "text": "a.txt", "device": workbench.devices()[0]}
    checked = Signature(everything).check(given)
    assert checked == {"count": 4, "rate": 2.0, "text": Path("a.txt"), "device": "cpu"}
    assert (type(checked["count"]), type(checked["rate"])) == (int, float)


def test_partials_required_values_and_any_keywords():
    def loose(needed, other=1, **more):
        yield {}

    with pytest.raises(TypeError, match="loose needs a value for needed"):
        Signature(loose).complete({})
    bound = Signature(functools.partial(loose, needed=2))
    assert bound.complete({"extra": 3}) == {"needed": 2, "other": 1, "extra": 3}


@pytest.mark.parametrize("arguments", [(1, 1), (0, np.inf), (0, 1, 0), (0, 1, None, True)])
def test_a_range_that_makes_no_slider_is_refused(arguments):
    with pytest.raises(ValueError, match="must be"):
        lab.Range(*arguments)
