import numpy as np
import pytest

from wikibridge.config.parameters.formula import parse_formula


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("10 * APROCS - LOAD - JOBCOUNT", 37.5),
        ("aprocs+ .5 * LOAD", 4.25),
        ("-LOAD - 5*JOBCOUNT", -10.5),
        ("2 * (APROCS - -1) / JOBCOUNT / 2", 2.5),
        ("1e3", 1000),
    ],
)
def test_arithmetic(text, value):
    assert parse_formula(text).evaluate({"APROCS": 4.0, "LOAD": 0.5, "JOBCOUNT": 2.0}) == value


def test_arrays_and_division_by_zero():
    formula = parse_formula("8 / LOAD")
    assert formula.names == {"LOAD"}
    assert formula.evaluate({"LOAD": np.array([2.0, 0.0])}).tolist() == [4, 0]
    assert formula.evaluate({"LOAD": 0.0}) == 0


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "ends"),
        ("LOAD +", "ends"),
        ("LOAD LOAD", "operator"),
        ("(LOAD", "missing"),
        ("9 ** 9", "not a usable"),
        ("LOAD.real", "operator"),
        ("1e999", "not a usable"),
        ("(" * 100 + "1" + ")" * 100, "nest"),
        ("1+" * 1000 + "1", "characters"),
    ],
)
def test_anything_else_is_refused(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_formula(text)
