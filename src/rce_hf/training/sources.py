"""Groups the sources of a run into corpora, and reads them once on each machine."""

import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from transformers import TrainingArguments

from rce_hf.data.files import find_files
from rce_hf.data.reader import Source, describe_source, is_stream, read_lines
from rce_hf.data.word_stream import MAX_WORDS, WordStream, write_stream
from rce_hf.model.tokenization_rce import RCETokenizer
from rce_hf.training.distributed import synchronize_processes
from rce_hf.training.options import RunOptions
from rce_hf.training.run_directory import RunDirectory
from rce_hf.utils.errors import InputError
from rce_hf.utils.logging import get_logger

logger = get_logger(__name__)

_MAX_LISTED_NAMES = 3


def group_sources(sources: Sequence[Source], weights: Sequence[float] | None) -> list[Sequence[Source]]:
    """Validate the sources, and group them into corpora.

    Args:
        sources: The text sources.
        weights: The value of `--weights`.

    Returns:
        One group for each source if there are weights, otherwise one group of all sources.
    """
    if not sources:
        raise InputError("Name a corpus: files, directories or globs, or --dataset NAME.")
    for source in sources:
        if isinstance(source, str | Path):
            # Report a wrong path before any source is read.
            find_files(source)
    if weights is None:
        return [sources]
    if len(weights) != len(sources) or not all(0 < weight < math.inf for weight in weights):
        raise InputError(f"--weights needs one positive number for each of the {len(sources)} corpora; got {weights}.")
    return [[source] for source in sources]


def describe_source_group(group: Sequence[Source]) -> str:
    """Describe a corpus for messages and the model card.

    Args:
        group: The sources of the corpus.

    Returns:
        The names of the first few sources, and the number of the others.
    """
    description = ", ".join(map(describe_source, group[:_MAX_LISTED_NAMES]))
    if len(group) > _MAX_LISTED_NAMES:
        description += f" and {len(group) - _MAX_LISTED_NAMES} more"
    return description


def write_once_per_machine(write: Callable[[Path], None], scratch_directory: Path, args: TrainingArguments) -> Path:
    """Call `write` in one process on each machine, while the other processes wait. Every process must call this.

    Args:
        write: Fills an empty directory. If it raises, all processes raise.
        scratch_directory: The parent of that directory.
        args: Provides the process indices.

    Returns:
        The directory of this machine.
    """
    writer_index = args.process_index - args.local_process_index
    directory = scratch_directory / f"corpus-{writer_index}"
    with synchronize_processes(args):
        if args.local_process_index == 0:
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir(parents=True)
            write(directory)
    return directory


def load_word_stream(
    sources: Sequence[Source],
    tokenizer: RCETokenizer,
    options: RunOptions,
    args: TrainingArguments,
    run_directory: RunDirectory,
    stream_word_limit: int,
) -> WordStream:
    """Store the sources on disk as word ids. One process on each machine reads them.

    Args:
        sources: The text sources.
        tokenizer: Splits the text into words.
        options: Provides the corpus weights, the encoding and the text column.
        args: Provides the process indices.
        run_directory: The output directory, which holds the run's temporary files.
        stream_word_limit: The number of words after which reading a streamed source stops.

    Returns:
        The stored words of all corpora.
    """
    corpora = [
        (describe_source_group(group), _read_group_lines(group, options, stream_word_limit))
        for group in group_sources(sources, options.weights)
    ]
    directory = write_once_per_machine(
        lambda path: write_stream(path, corpora, tokenizer), run_directory.scratch_directory, args
    )
    stream = WordStream(directory, options.weights)
    for summary in stream.summaries:
        if not summary.words:
            raise InputError(f"There is no text in {summary.name}.")
        logger.info(f"Read {summary.name}: {summary.words:,} words, {summary.documents:,} documents.")
    if stream.evicted_count:
        logger.info(
            f"Left out {stream.evicted_count:,} occurrences of rare words: "
            f"a run keeps the {MAX_WORDS:,} most frequent words."
        )
    return stream


def _read_group_lines(group: Sequence[Source], options: RunOptions, stream_word_limit: int) -> Iterator[str]:
    for source in group:
        lines = read_lines(source, encoding=options.encoding, column=options.text_column)
        if is_stream(source):
            lines = _limit_words(lines, stream_word_limit, describe_source(source))
        yield from lines


def _limit_words(lines: Iterator[str], word_limit: int, source_name: str) -> Iterator[str]:
    word_count = 0
    for line in lines:
        if word_count >= word_limit:
            logger.info(f"Stopped reading the stream {source_name}; --word_budget sets the limit.")
            break
        word_count += len(line.split())
        yield line
    # An empty line ends the last document.
    yield ""
