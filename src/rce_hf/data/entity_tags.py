"""Entity tagging schemes: IO, IOB1, IOB2, IOE1, IOE2, IOBES, BILOU and BMES, with a prefix, a suffix or no type."""

import re
from collections import Counter
from collections.abc import Iterable

from rce_hf.utils.errors import InputError

OUTSIDE_TAG = "O"
# Maps the position markers of all schemes to those of IOBES.
_IOBES_MARKERS = {"B": "B", "I": "I", "M": "I", "E": "E", "L": "E", "S": "S", "U": "S"}
_MARKER_PATTERN = f"(?P<marker>[{''.join(_IOBES_MARKERS)}])"
_NOTATIONS = [
    re.compile(f"{_MARKER_PATTERN}[-_](?P<type>.+)"),  # B-PER
    re.compile(f"(?P<type>.+)[-_]{_MARKER_PATTERN}"),  # PER-B
    re.compile(_MARKER_PATTERN),  # B
]
_DEFAULT_ENTITY_TYPE = "ENTITY"
# Any position marker, known or not. A tag without one is an entity type of the IO scheme.
_ANY_MARKER_PATTERN = r"(?:[a-z]|begin|inside|middle|end|start|last|single|unit)"
_MARKED_TAG = re.compile(rf"{_ANY_MARKER_PATTERN}[-_:./].+|.+[-_:./]{_ANY_MARKER_PATTERN}", re.IGNORECASE)
_BEGIN_OR_INSIDE_TAG = re.compile(r"[BI][-_].+|.+[-_][BI]")


def is_marked_tag(tag: str) -> bool:
    """Check whether a tag specifies a position relative to an entity span.

    Args:
        tag: The tag, such as `B-PER`.

    Returns:
        True if `tag` is `O` or has a position marker of any scheme, supported or not.
    """
    return tag == OUTSIDE_TAG or tag in _IOBES_MARKERS or bool(_MARKED_TAG.fullmatch(tag))


def has_entity_tags(tags: Iterable[str]) -> bool:
    """Check whether tags mark entity spans.

    Args:
        tags: The tag of every word, including repetitions.

    Returns:
        True for any scheme with position markers, supported or not. IO tags are indistinguishable from other tag sets.
    """
    tag_counts = Counter(tags)
    if OUTSIDE_TAG not in tag_counts:
        return False
    if all(map(is_marked_tag, tag_counts)):
        return True
    # Requiring a majority tolerates a few malformed tags, and excludes text with a few words such as "B-movie".
    marked_count = sum(count for tag, count in tag_counts.items() if is_marked_tag(tag))
    return marked_count > tag_counts.total() / 2 and any(map(_BEGIN_OR_INSIDE_TAG.fullmatch, tag_counts))


def map_to_iobes(tags: Iterable[str]) -> dict[str, str]:
    """Map entity tags to IOBES tags in prefix notation, such as `PER-L` to `E-PER`.

    Args:
        tags: Tags that all use the same notation. Tags without a position marker are IO tags.

    Returns:
        The IOBES tag for each distinct tag and for `O`.
    """
    entity_tags = sorted(set(tags) - {OUTSIDE_TAG})
    for notation in _NOTATIONS:
        matches = list(filter(None, map(notation.fullmatch, entity_tags)))
        if len(matches) == len(entity_tags):
            return {OUTSIDE_TAG: OUTSIDE_TAG} | {match[0]: _format_iobes_tag(match) for match in matches}
    if any(tag in ("B", "I") or _MARKED_TAG.fullmatch(tag) for tag in entity_tags):
        mismatches_by_notation = [
            [tag for tag in entity_tags if not notation.fullmatch(tag)] for notation in _NOTATIONS
        ]
        unknown_tags = min(mismatches_by_notation, key=len)
        raise InputError(
            f"Unknown entity scheme: the tag {unknown_tags[0]!r} among {entity_tags[:8]}. Use IO, IOB, IOE, IOBES, "
            "BILOU or BMES tags in one notation (B-PER, PER-B or B), with O outside entities."
        )
    return {OUTSIDE_TAG: OUTSIDE_TAG} | {tag: f"I-{tag}" for tag in entity_tags}


def _format_iobes_tag(match: re.Match[str]) -> str:
    marker = _IOBES_MARKERS[match["marker"]]
    entity_type = match.groupdict().get("type", _DEFAULT_ENTITY_TYPE)
    return f"{marker}-{entity_type}"
