"""The word pattern matches identically on every supported Python version."""

import json
import re
import shutil
import subprocess
from re import _constants, _parser

import pytest

from rce_hf.model.rce_alphabet import build_word_pattern

PATTERN_ARGUMENTS = [(48,), (16, "'-"), (48, "€", "@$|+*")]
SPLIT_SCRIPT = "import json, re, sys; print(json.dumps(re.findall(*json.load(sys.stdin))))"


def find_possessive_bodies(node):
    if isinstance(node, tuple) and node and node[0] is _constants.POSSESSIVE_REPEAT:
        _, _, body = node[1]
        yield body
    if isinstance(node, tuple | list | _parser.SubPattern):
        for child in node:
            yield from find_possessive_bodies(child)


@pytest.mark.parametrize("arguments", PATTERN_ARGUMENTS)
def test_possessive_repeats_apply_only_to_character_classes(arguments):
    """Python 3.11.0 to 3.11.4 do not restore the position when a longer body fails."""
    for body in find_possessive_bodies(_parser.parse(build_word_pattern(*arguments))):
        assert [operator for operator, _ in body] == [_constants.IN]


@pytest.mark.parametrize("arguments", PATTERN_ARGUMENTS)
def test_system_python_splits_an_emoji_from_its_word(arguments):
    """The system interpreter of Debian 12 is Python 3.11.2."""
    interpreter = shutil.which("python3.11", path="/usr/bin")
    if interpreter is None:
        pytest.skip("The system has no Python 3.11.")
    pattern = build_word_pattern(*arguments)
    text = "great😀 a𐐀b😀c x𠀀"
    output = subprocess.check_output([interpreter, "-c", SPLIT_SCRIPT], input=json.dumps([pattern, text]), text=True)
    assert json.loads(output) == re.findall(pattern, text) == ["great", "😀", "a𐐀b", "😀", "c", "x", "𠀀"]
