"""The two layers that keep text from being read as structure.

A backslash protects a character of a value. Maui removes backslashes before it splits a list,
so they cannot protect a separator inside one of its names: `%XX` does that.
"""

import re

_ESCAPED = re.compile(r"\\(.)", re.DOTALL)
_SPECIAL_IN_VALUE = re.compile(r"[#;:\\]")
_SPECIAL_IN_LIST = re.compile(r"[#;\\]")
_SPECIAL_IN_WORD = re.compile(r'[#;:\\"= \t\r\n]')

_SEPARATOR_CODES = r"(?:0A|20|25|2A|2C|3A|3B|3D|40|5B|5D|7C)"
_SPECIAL_IN_NAME = re.compile(rf"[\n *,:;=@\[\]|]|%(?={_SEPARATOR_CODES})")
_PROTECTED = re.compile(rf"%({_SEPARATOR_CODES})")


def _backslashed(found: re.Match[str]) -> str:
    return "\\" + found[0]


def escape(text: str) -> str:
    """Make text safe as a record's id or as the value of a field."""
    escaped = _SPECIAL_IN_VALUE.sub(_backslashed, text)
    if ";" in text or "\n" in text:
        # Maui splits a new job at these even if they are escaped, and would find fields.
        return escaped.replace("=", "\\=")
    return escaped


def escape_list(text: str) -> str:
    """Like `escape`, for a value whose colons are separators."""
    return _SPECIAL_IN_LIST.sub(_backslashed, text)


def escape_word(text: str) -> str:
    """Make text safe as one word of a command."""
    return text if text.isalnum() else _SPECIAL_IN_WORD.sub(_backslashed, text)


def unescape(text: str) -> str:
    return _ESCAPED.sub(r"\1", text) if "\\" in text else text


def split_unescaped(text: str, separator: str) -> list[str]:
    """Split at each separator that no backslash protects. Empty parts are dropped."""
    if "\\" not in text:
        return [*filter(None, text.split(separator))]
    return re.findall(rf"(?s)(?:[^{separator}\\]++|\\.?)++", text)


def protect(name: str) -> str:
    """Make a name safe as an item of a list."""
    if name.isalnum():
        return name
    return _SPECIAL_IN_NAME.sub(lambda found: f"%{ord(found[0]):02X}", name)


def unprotect(item: str) -> str:
    if "%" not in item:
        return item
    return _PROTECTED.sub(lambda found: chr(int(found[1], 16)), item)
