"""Print src/rce_hf/model/rce_unicode_tables.py. Needs Python 3.11, whose tables are Unicode 14.

Stored models depend on that module, so it never changes. This script records how it was derived.
"""

import itertools
import sys
import textwrap
import unicodedata


def code_points(ranges):
    spans = ([int(end, 16) for end in span.split("-")] for span in ranges.split())
    return {point for span in spans for point in range(span[0], span[-1] + 1)}


def as_ranges(points):
    for _, run in itertools.groupby(enumerate(sorted(points)), lambda item: item[1] - item[0]):
        first, *rest = (point for _, point in run)
        yield f"{first:X}-{rest[-1]:X}" if rest else f"{first:X}"


# Blocks of the alphabets, abjads and abugidas in use, the smaller syllabaries, and everyday punctuation.
ALPHABET_BLOCKS = code_points(
    "0-20FF 2116 2122 2212 2C00-2E7F 3000-31FF A4D0-ABFF D7B0-D7FF FB00-FB4F FE00-FE2F FE70-FEFF FF01-FF9F "
    "104B0-104FF 10780-107BF 10D00-10D3F 10E80-10EBF 11080-1174F 11800-1184F 118A0-118FF 11AB0-11AFF 11D00-11DAF "
    "11FB0 16A40-16B8F 16E40-16E9F 16F00-16F9F 1DF00-1DFFF 1E100-1E14F 1E290-1E2FF 1E7E0-1E95F"
)
DIACRITIC_BLOCKS = code_points("300-34E 350-36F 1AB0-1AFF 1DC0-1DFF 20D0-20FF FE20-FE2F")
# Thai, Lao, Myanmar, Khmer, the Tai scripts, Buginese, Balinese, Batak, kana, Yi and Javanese.
UNSPACED_BLOCKS = code_points(
    "E00-EFF 1000-109F 1780-17FF 1950-19DF 1A00-1AAF 1B00-1B7F 1BC0-1BFF 3040-30FF 31F0-31FF A000-A48F A980-A9FF "
    "AA60-AADF FF66-FF9D"
)
HAN_BLOCKS = code_points("3400-4DBF 4E00-9FFF F900-FAFF 20000-3FFFF")
FUTURE_SYMBOL_BLOCKS = code_points("20A0-20CF 2190-2BFF 2E00-2E7F 1F000-1FFFF")
SKIN_TONES = code_points("1F3FB-1F3FF")


def is_capital(char):
    return char.lower() != char and char.lower().upper() == char


def tables():
    categories = {}
    for point in range(sys.maxunicode + 1):
        categories.setdefault(unicodedata.category(chr(point)), set()).add(point)

    def of(*prefixes):
        return set().union(*(points for name, points in categories.items() if name.startswith(prefixes)))

    later = of("Cn")
    assigned = of("") - later
    spaces = {point for point in assigned if chr(point).isspace()}
    atoms = {point for point in assigned if unicodedata.is_normalized("NFD", chr(point))}
    capitals = {point for point in atoms if is_capital(chr(point))}
    diacritics = DIACRITIC_BLOCKS & atoms
    return {
        "ASSIGNED": assigned,
        "SPACES": spaces,
        "MARKS": of("M", "Cf") | SKIN_TONES,
        "PUNCTUATION": (of("P", "S", "Cc") | (later & FUTURE_SYMBOL_BLOCKS)) - spaces - SKIN_TONES,
        "HAN": HAN_BLOCKS,
        "UNSPACED": of("L") & UNSPACED_BLOCKS,
        "CAPITALS": capitals,
        "DIACRITICS": diacritics,
        "LETTERS": (ALPHABET_BLOCKS & atoms) - capitals - diacritics - spaces - of("Cc"),
    }


def render():
    lines = ['"""Character classes frozen at Unicode 14, as hexadecimal ranges. Made by scripts/freeze_unicode.py."""']
    for name, points in tables().items():
        lines += ["", f'{name} = """', *textwrap.wrap(" ".join(as_ranges(points)), 120, break_on_hyphens=False), '"""']
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    if unicodedata.unidata_version != "14.0.0":
        sys.exit(f"This Python has Unicode {unicodedata.unidata_version}; run the script with Python 3.11.")
    sys.stdout.write(render())
