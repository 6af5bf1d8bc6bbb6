"""PRIORITYF: arithmetic over a node's figures."""

import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct

VARIABLES = (
    *("ADISK", "AMEM", "APROCS", "ASWAP", "CDISK", "CMEM", "CPROCS", "CSWAP"),
    *("JOBCOUNT", "LOAD", "PREF", "PRIORITY", "RESAFFINITY", "SPEED", "USAGE"),
)
MAX_LENGTH = 1000
MAX_DEPTH = 20
_TOKEN = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:E[+-]?[0-9]+)?|[A-Z_][A-Z0-9_]*|\S"


def _divide(left: Any, right: Any) -> Any:
    """Gives 0 for a division by 0, element by element on arrays."""
    return left * (right != 0) / (right + (right == 0))


_OPERATORS: Mapping[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide,
}


class Formula(Struct, frozen=True):
    text: str
    steps: tuple[str | float, ...]
    """Numbers, variables and operators in postfix order."""

    @property
    def names(self) -> frozenset[str]:
        return frozenset(name for name in VARIABLES if name in self.steps)

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        """Takes floats or NumPy arrays. A formula without variables gives a float."""
        stack: list[Any] = []
        for step in self.steps:
            if not isinstance(step, str):
                stack.append(step)
            elif step in _OPERATORS:
                right = stack.pop()
                stack.append(_OPERATORS[step](stack.pop(), right))
            else:
                stack.append(values[step])
        return stack.pop()


def parse_formula(text: str) -> Formula:
    """Raises ValueError."""
    if len(text) > MAX_LENGTH:
        raise ValueError(f"a formula may have at most {MAX_LENGTH} characters")
    tokens = re.findall(_TOKEN, text.upper())
    parser = _Parser(tokens)
    parser.expression(0)
    if parser.ahead:
        raise ValueError(f"expected an operator before {parser.ahead[-1]!r}")
    return Formula(" ".join(tokens), tuple(parser.steps))


class _Parser:
    def __init__(self, tokens: list[str]) -> None:
        self.ahead = tokens[::-1]
        self.steps: list[str | float] = []

    def take(self, *wanted: str) -> str:
        return self.ahead.pop() if self.ahead and self.ahead[-1] in wanted else ""

    def expression(self, depth: int) -> None:
        self.term(depth)
        while sign := self.take("+", "-"):
            self.term(depth)
            self.steps.append(sign)

    def term(self, depth: int) -> None:
        self.operand(depth)
        while sign := self.take("*", "/"):
            self.operand(depth)
            self.steps.append(sign)

    def operand(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise ValueError(f"a formula may nest at most {MAX_DEPTH} deep")
        if not self.ahead:
            raise ValueError("the formula ends where a number or a variable should follow")
        token = self.ahead.pop()
        if token in ("+", "-"):
            self.steps.append(0.0)
            self.operand(depth + 1)
            self.steps.append(token)
        elif token == "(":
            self.expression(depth + 1)
            if not self.take(")"):
                raise ValueError("a ')' is missing")
        elif token in VARIABLES:
            self.steps.append(token)
        elif re.match(r"\.?[0-9]", token) and float(token) < 1e30:
            self.steps.append(float(token))
        else:
            raise ValueError(f"{token!r} is not a usable number or one of {', '.join(VARIABLES)}")
