"""CoNLL files in the layouts of published datasets, and the options that select their columns and features."""

import pytest

import rce_hf
from rce_hf import InputError
from rce_hf.data.tagged import read_tagged_sentences
from rce_hf.evaluation.task_registry import get_task_class
from rce_hf_cli import main

WORDS = [["Anna", "Berg", "visits", "Oslo"], ["#news", "from", "Bergen", "today"], ["#", "1", "is", "Per"]]
ENTITY_TAGS = [["B-PER", "I-PER", "O", "B-LOC"], ["O", "O", "B-LOC", "O"], ["O", "O", "O", "B-PER"]]
POS_TAGS = [["PROPN", "PROPN", "VERB", "PROPN"], ["X", "ADP", "PROPN", "NOUN"], ["SYM", "NUM", "VERB", "PROPN"]]
LAYOUTS = {
    "index": {"row_template": "{index}\t{word}\t{tag}"},
    "index, placeholder and annotator": {"row_template": "{index}\t{word}\t{tag}\t-\t{annotator}"},
    "document id and index": {"row_template": "doc{sentence_index} {index} {word} {tag}"},
    "id comment of the same width": {"row_template": "{word} _ _ {tag}", "comment": "# id 00-{} domain=de\n"},
    "comment without spaces": {"row_template": "{word} {tag}", "comment": "# sent_id={}\n"},
    "comment with tabs": {"row_template": "{index}\t{word}\t{tag}", "comment": "#\thttp://example.org/{}\t[2009]\n"},
    "free-text comment": {"row_template": "{word}\t{tag}", "comment": "# the sentence {}\n"},
    "header": {"row_template": "{word}\t{tag}", "header": "Token\tLabel\n"},
    "header in another language": {"row_template": "{word}\t{tag}", "header": "Wort\tKlasse\n\n"},
    "repeated header": {"row_template": "{index}\t{word}\t{tag}", "comment": "id\tword\ttag\n"},
    "tag first": {"row_template": "{tag}\t{word}"},
    "tag first with header": {"row_template": "{tag} {word}", "header": "tag word\n"},
    "CoNLL-U Plus": {"row_template": "{index}\t{tag}\t{word}", "header": "# global.columns = ID NE FORM\n"},
}
CONLLU = (
    "1-2 zum _ _ _ _ _ _ _ _\n1 zu _ ADP APPR _ _ _ _ _\n2 dem _ DET ART Gender=Neut|Case=Dat _ _ _ _\n"
    "3 Haus _ NOUN NN Number=Sing _ _ _ _\n\n"
).replace(" ", "\t")


def write_conll(path, row_template, tags=ENTITY_TAGS, comment="", header=""):
    """Write each sentence twice. `row_template` formats a word's line, and `comment` precedes each sentence."""
    blocks = []
    for sentence_index, (sentence_words, sentence_tags) in enumerate(zip(WORDS * 2, tags * 2, strict=True)):
        lines = [comment.format(sentence_index)]
        for index, (word, tag) in enumerate(zip(sentence_words, sentence_tags, strict=True), 1):
            line = row_template.format(
                sentence_index=sentence_index,
                index=index,
                word=word,
                tag=tag,
                lowercase_tag=tag.lower(),
                annotator="-" if tag == "O" else "kim",
            )
            lines.append(line + "\n")
        blocks.append("".join(lines))
    path.write_text(header + "\n".join(blocks), encoding="utf-8")
    return path


def build_tagged_sentences(tags):
    return [list(zip(*pair, strict=True)) for pair in zip(WORDS * 2, tags * 2, strict=True)]


@pytest.mark.parametrize("tags", [ENTITY_TAGS, POS_TAGS], ids=["entities", "pos"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_parses_to_the_same_sentences(layout, tags, tmp_path):
    path = write_conll(tmp_path / "data.txt", tags=tags, **LAYOUTS[layout])
    assert read_tagged_sentences(path, "utf-8") == build_tagged_sentences(tags)


def test_a_first_row_that_resembles_a_header_is_parsed_as_data(tmp_path):
    (tmp_path / "data.txt").write_text("Form NE\nist VAFIN\n\nKassel NE\n")
    assert read_tagged_sentences(tmp_path / "data.txt", "utf-8") == [
        [("Form", "NE"), ("ist", "VAFIN")],
        [("Kassel", "NE")],
    ]


@pytest.mark.parametrize(
    ("row_template", "word_column", "tag_column"),
    [("{index}\t{word}\t{tag}\tO", 2, 3), ("{word} {tag} {annotator}", 1, 2), ("{tag} {word} {lowercase_tag}", 2, 1)],
)
def test_an_ambiguous_layout_requires_column_flags(row_template, word_column, tag_column, tmp_path):
    path = write_conll(tmp_path / "data.txt", row_template)
    with pytest.raises(InputError, match="--word_column and --tag_column"):
        read_tagged_sentences(path, "utf-8")
    sentences = read_tagged_sentences(path, "utf-8", word_column=word_column, tag_column=tag_column)
    assert sentences == build_tagged_sentences(ENTITY_TAGS)


def test_lowercase_tags_before_the_words_are_not_read_as_words(tmp_path):
    path = write_conll(tmp_path / "data.txt", "{lowercase_tag} {word}")
    with pytest.raises(InputError, match="--word_column"):
        read_tagged_sentences(path, "utf-8")


@pytest.mark.parametrize(("task", "flags"), [("ner", "--folds 2"), ("tagging", ""), ("clusters", "--clusters 2")])
def test_tasks_accept_column_flags(task, flags, tmp_path):
    path = write_conll(tmp_path / "data.txt", "{index} {word} {tag} O", header="n token outer inner\n")
    command = ["evaluate", task, "no-such-model", "--data", str(path), *flags.split()]
    with pytest.raises(SystemExit, match="ambiguous"):
        main(command)
    with pytest.raises(SystemExit, match="--tag_column 5 selects no column"):
        main([*command, "--tag_column", "5"])
    with pytest.raises(SystemExit, match="no-such-model cannot be loaded"):
        main([*command, "--word_column", "2", "--tag_column", "Outer"])


def test_a_column_flag_selects_another_conllu_column(tmp_path):
    (tmp_path / "a.conllu").write_text(CONLLU)
    expected = [[("zu", "APPR"), ("dem", "ART"), ("Haus", "NN")]]
    assert read_tagged_sentences(tmp_path / "a.conllu", "utf-8", tag_column="xpos") == expected


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        (["all"], {"ADP", "DET|Case=Dat|Gender=Neut", "NOUN|Number=Sing"}),
        ("Gender", {"ADP", "DET|Gender=Neut", "NOUN"}),
    ],
)
def test_selected_features_are_appended_to_the_tag(features, expected, tmp_path):
    (tmp_path / "a.conllu").write_text(CONLLU * 5)
    assert set(get_task_class("tagging")(tmp_path / "a.conllu", features=features).tag_names) == expected
    assert set(get_task_class("clusters")(tmp_path / "a.conllu", features=features, clusters=2).tags) == expected


@pytest.mark.parametrize("task", ["tagging", "clusters"])
def test_a_feature_missing_from_the_data_is_an_error(task, tmp_path):
    (tmp_path / "a.conllu").write_text(CONLLU * 5)
    with pytest.raises(InputError, match=r"--features Csae matches no feature.*Case, Gender, Number"):
        rce_hf.evaluate(task, "no-such-model", tmp_path / "a.conllu", features=["Number", "Csae"])
    for data in (write_conll(tmp_path / "a.conll", "{word} {tag}"), build_tagged_sentences(POS_TAGS)):
        with pytest.raises(InputError, match="has no CoNLL-U features"):
            rce_hf.evaluate(task, "no-such-model", data, features=["all"])
