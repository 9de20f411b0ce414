"""Exact word counts on disk, for corpora with more distinct words than fit in memory."""

import sqlite3
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

_CREATE_TABLE_SQL = "CREATE TABLE counts (word BLOB PRIMARY KEY, count INTEGER, checksum INTEGER) WITHOUT ROWID"
_UPSERT_SQL = "INSERT INTO counts VALUES (?, ?, ?) ON CONFLICT (word) DO UPDATE SET count = count + excluded.count"
# The checksum breaks ties without favoring a file or a script.
_SELECT_MOST_FREQUENT_SQL = "SELECT word, count FROM counts ORDER BY count DESC, checksum, word LIMIT ?"


class CountStore:
    """Sums partial counts in a temporary SQLite database. No file exists until the first `add_counts`.

    Args:
        directory: The directory for the database file.

    Attributes:
        is_empty: Whether the store holds no database.
    """

    def __init__(self, directory: Path) -> None:
        self._path = directory / "counts.sqlite"
        self.is_empty = True

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        # One process uses the file, and network file systems may not support locks.
        uri = f"{self._path.resolve().as_uri()}?nolock=1"
        try:
            with closing(sqlite3.connect(uri, uri=True)) as connection, connection:
                connection.execute("PRAGMA journal_mode = OFF")
                connection.execute("PRAGMA synchronous = OFF")
                yield connection
        except sqlite3.OperationalError as error:
            raise OSError(f"Storing word counts in {self._path} failed: {error}.") from error

    def add_counts(self, counts: Iterable[tuple[str, int]]) -> None:
        """Add partial counts to the totals.

        Args:
            counts: Pairs of a word and its count.
        """
        # Insertion in key order visits each page of the table once.
        rows = sorted((word.encode(errors="surrogatepass"), count) for word, count in counts)
        with self._connect() as connection:
            if self.is_empty:
                connection.execute(_CREATE_TABLE_SQL)
            connection.executemany(_UPSERT_SQL, ((word, count, zlib.crc32(word)) for word, count in rows))
        self.is_empty = False

    def pop_most_frequent(self, word_count: int) -> dict[str, int]:
        """Read the largest totals, and delete the database. The store must not be empty.

        Args:
            word_count: The maximum number of words to return.

        Returns:
            The total count of each word, in descending order.
        """
        with self._connect() as connection:
            rows = connection.execute(_SELECT_MOST_FREQUENT_SQL, [word_count])
            counts = {word.decode(errors="surrogatepass"): count for word, count in rows}
        self._path.unlink()
        self.is_empty = True
        return counts
