"""Numbers as they are pasted from code, logs, papers and spreadsheets, brought to one spelling."""

import re
import unicodedata

from fpconv.core.errors import UsageError

_SYMBOLS = str.maketrans(
    {"−": "-", "–": "-", "×": "*", "⋅": "*", "÷": "/", "∞": "inf", "π": "pi", "ε": "eps"}
    | dict.fromkeys("\N{LEFT SINGLE QUOTATION MARK}\N{RIGHT SINGLE QUOTATION MARK}", "'")
    | dict.fromkeys("“”", '"')
)

_WRAPPERS = [
    re.compile(pattern)
    for pattern in (
        r"(?:[=≈])(.+)",
        r"(.+)[,;]",
        r"\"(.+)\"",
        r"'(.+)'",
        r"`(.+)`",
        r"\[(.+)\]",
        # np.float32(3.14), float('inf'), tensor(3.1400, dtype=torch.bfloat16)
        r"(?:\w+\.)*(?:tensor|array|b?float\w*|half|double|decimal)\(([^,]+)(?:, *\w+=.*)?\)",
    )
]
_MOST_WRAPPERS = 10

_GROUPED = re.compile(
    r"""(?P<sign>[-+]?)
        (?P<whole>[1-9]\d{0,2} (?P<separator>[,. ]) (?:\d{3}(?P=separator))* \d{3}
                | [1-9]\d? (?:,\d\d)+ ,\d{3})  # lakhs and crores
        (?: (?!(?P=separator)) [.,] (?P<fraction>\d+) )?
        (?P<rest>e[-+]?\d+|%)?""",
    re.VERBOSE,
)


def normalise(text: str) -> str:
    """Lower case and plain symbols, without the quotes or call around the number."""
    text = text.strip()
    if not text.isascii():
        text = re.sub("[⁺⁻]?[⁰¹²³⁴-⁹]+", lambda m: "^" + unicodedata.normalize("NFKC", m[0]), text)
        text = "".join(map(_plain, text)).translate(_SYMBOLS).strip()
    text = text.lower()
    if re.match(r"\S{40,} *\r?\n", text):  # one long number, as the terminal wrapped it
        text = "".join(text.split())
    for _ in range(_MOST_WRAPPERS):
        inner = next(filter(None, (wrapper.fullmatch(text) for wrapper in _WRAPPERS)), None)
        if not inner:
            break
        text = inner[1].strip()
    return text


def remove_separators(text: str) -> tuple[str, bool]:
    """Drop digit separators. Also say whether that took a guess, as 65,504 does."""
    if (found := _GROUPED.fullmatch(text)) and not re.fullmatch(r"[^.,]*\.[^.,]*", text):
        whole = re.sub(r"\D", "", found["whole"])
        guessed = len(found["whole"]) == len(whole) + 1 and not found["fraction"]
        fraction = f".{found['fraction']}" if found["fraction"] else ""
        return found["sign"] + whole + fraction + (found["rest"] or ""), guessed
    if re.fullmatch(r"[-+]?\d+( \d{3})*\.(\d{3,5} )*\d+(e[-+]?\d+)?", text):  # 3.141 592 65
        return text.replace(" ", ""), False
    if re.fullmatch(r"[-+]?\d*,\d+(e[-+]?\d+|%)?", text):
        point = f"write {text.replace(',', '.')}" if len(text) < 30 else "use a point"
        raise UsageError(
            f"the comma is ambiguous; {point} for a decimal, or give two values separately"
        )
    return re.sub(r"(?<=[\da-f])[_'](?=[\da-f])", "", text), False


def _plain(character: str) -> str:
    # NFKC on the whole text would turn 1½ into 11/2.
    category = unicodedata.category(character)
    if category == "Zs" or unicodedata.east_asian_width(character) == "F":
        return unicodedata.normalize("NFKC", character)
    return "" if category == "Cf" else character
