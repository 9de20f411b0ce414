import pytest
import transformers

from rce_hf.utils.logging import get_logger

logger = get_logger("rce_hf.example")


@pytest.fixture(autouse=True)
def use_default_logging(monkeypatch):
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    original_verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_warning()
    yield
    transformers.logging.set_verbosity(original_verbosity)


def test_info_messages_go_to_stderr_by_default(capsys):
    logger.debug("debug message")
    logger.info("info message")
    assert capsys.readouterr() == ("", "info message\n")


def test_control_characters_are_escaped(capsys):
    logger.info("Größe \x1b[2J\n\u202e\ud800")
    assert capsys.readouterr().err == r"Größe \x1b[2J\n\u202e\ud800" + "\n"


def test_set_verbosity_error_hides_info_and_warning_messages(capsys):
    transformers.logging.set_verbosity_error()
    logger.info("info message")
    logger.warning("warning message")
    logger.error("error message")
    assert capsys.readouterr().err == "error message\n"


@pytest.mark.parametrize(("local_rank", "expected"), [("0", "info message\n"), ("1", "")])
def test_only_local_rank_zero_writes_messages(local_rank, expected, monkeypatch, capsys):
    monkeypatch.setenv("LOCAL_RANK", local_rank)
    logger.info("info message")
    assert capsys.readouterr().err == expected
