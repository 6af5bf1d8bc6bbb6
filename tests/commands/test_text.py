"""Other people's text, as every command and the status page show it."""

import json

import pytest

from wikibridge.control.formats import field
from wikibridge.text import printable, printable_json

HONEST = {
    "full-width space": "実験\u3000一",
    "Persian half-space": "\u0645\u06cc\u200c\u0631\u0648\u0645",
    "joined emoji": "👩🏽\u200d🔬 ❤\ufe0f\u200d🔥",
    "flag of Wales": "🏴\U000e0067\U000e0062\U000e0077\U000e006c\U000e0073\U000e007f",
}
DECEIVING = {
    "a\x1b[2J": r"a\x1b[2J",
    "a\x9b2J": r"a\x9b2J",
    "gpj\u202e.exe": r"gpj\u202e.exe",
    "ro\u200dot": r"ro\u200dot",
    "root\u200b": r"root\u200b",
    "root\u3164": r"root\u3164",
    "a\u2028b": r"a\u2028b",
    "a\U000e0067": r"a\U000e0067",
}


@pytest.mark.parametrize("text", HONEST.values(), ids=HONEST)
def test_spelling_stays_as_typed(text):
    assert printable(text) == text


@pytest.mark.parametrize(("text", "shown"), DECEIVING.items(), ids=DECEIVING.values())
def test_what_can_deceive_is_spelled_out(text, shown):
    assert printable(text) == shown


@pytest.mark.parametrize("text", DECEIVING, ids=DECEIVING.values())
def test_json_spells_it_out_too_and_keeps_its_value(text):
    encoded = printable_json(json.dumps(text, ensure_ascii=False).encode())
    assert (encoded.isascii(), json.loads(encoded)) == (True, text)


def test_a_column_is_one_word_whatever_its_spaces():
    assert field("a b\u3000c\xa0d") == "a_b_c_d"
