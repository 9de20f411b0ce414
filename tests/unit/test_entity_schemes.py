"""Entity metrics are independent of the tagging scheme and notation, and unknown schemes are rejected."""

import pytest
from pytest import approx

import rce_hf
from rce_hf import InputError
from rce_hf.evaluation.metrics import Entities
from rce_hf.evaluation.task_registry import get_task_class

# References with the spans 0-2, 3-4, 5 and 7, and predictions with the spans 3-4, 5 and 7-8.
SCHEMES = {
    "IOB1": ("I I I B I B O I O", "O O O I I B O I I"),
    "IOB2": ("B I I B I B O B O", "O O O B I B O B I"),
    "IOE1": ("I I E I E I O I O", "O O O I E I O I I"),
    "IOE2": ("I I E I E E O E O", "O O O I E E O I E"),
    "IOBES": ("B I E B E S O S O", "O O O B E S O B E"),
    "BILOU": ("B I L B L U O U O", "O O O B L U O B L"),
    "BMES": ("B M E B E S O S O", "O O O B E S O B E"),
}
NOTATIONS = ["{}-PER", "{}_PER", "PER-{}", "WORK-OF-ART_{}", "{}"]


def format_tags(markers, notation):
    return [marker if marker == "O" else notation.format(marker) for marker in markers.split()]


@pytest.mark.parametrize("notation", NOTATIONS)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_scores_do_not_depend_on_the_scheme(scheme, notation):
    reference_markers, predicted_markers = SCHEMES[scheme]
    references = format_tags(reference_markers, notation)
    predictions = format_tags(predicted_markers, notation)
    scores = Entities().compute(predictions=[predictions], references=[references])
    assert (scores["entity_f1"], scores["token_accuracy"]) == approx((4 / 7, 5 / 9))


def test_io_types_may_resemble_position_markers():
    scores = Entities().compute(predictions=[["L", "L", "O", "O"]], references=[["L", "L", "O", "P"]])
    assert scores["entity_f1"] == approx(2 / 3)


def test_predictions_may_use_a_different_notation_from_the_references():
    assert Entities().compute(predictions=[["PER", "PER"]], references=[["B-PER", "I-PER"]])["entity_f1"] == 1


@pytest.mark.parametrize("tags", ["B-PER X-PER O", "B-PER PER-I O", "B-PER PER O", "BEGIN-PER INSIDE-PER O", "B X O"])
def test_an_unknown_scheme_is_an_error(tags):
    with pytest.raises(InputError, match="Unknown entity scheme"):
        Entities().compute(predictions=[tags.split()], references=[tags.split()])


@pytest.mark.parametrize("task", ["ner", "tagging"])
def test_an_unknown_scheme_is_rejected_before_a_model_is_loaded(task):
    sentences = [[("a", "B-PER"), ("b", "X-PER"), (f"c{index}", "O")] for index in range(10)]
    with pytest.raises(InputError, match="Unknown entity scheme: the tag 'X-PER'"):
        rce_hf.evaluate(task, "no-such-model", sentences)


@pytest.mark.parametrize(("tags", "expected"), [("B I O", True), ("PER-B PER-I O", True), ("N V O", False)])
def test_tagging_reports_entity_f1_for_entity_tags_only(tags, expected):
    sentence = list(zip("abc", tags.split(), strict=True))
    task = get_task_class("tagging")([sentence] * 10)
    assert task.has_entities == expected
