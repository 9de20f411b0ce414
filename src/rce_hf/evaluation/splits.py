"""Seeded train/test splits and cross-validation folds.

Data is often sorted by label, source or topic, so its last part would not be a representative test set.
"""

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import TypeVar

import numpy as np
from sklearn.model_selection import GroupKFold, StratifiedKFold, train_test_split

from rce_hf.data.sentences import Sentence
from rce_hf.utils.errors import InputError

Item = TypeVar("Item")
# The row indices of the training set and of the test set.
Fold = tuple[np.ndarray, np.ndarray]

_TEST_FRACTION = 0.2
_SEED = 0
_MAX_PASSAGE_SENTENCES = 20


def split_randomly(items: Sequence[Item], test_fraction: float = _TEST_FRACTION) -> tuple[list[Item], list[Item]]:
    """Hold out a random sample.

    Args:
        items: The items to split.
        test_fraction: The fraction of `items` to hold out. The count is rounded up.

    Returns:
        The training items and the test items, each in their original order.
    """
    test_count = math.ceil(len(items) * test_fraction)
    test_indices = set(np.random.default_rng(_SEED).permutation(len(items))[:test_count].tolist())
    train_items = [item for index, item in enumerate(items) if index not in test_indices]
    test_items = [item for index, item in enumerate(items) if index in test_indices]
    return train_items, test_items


def split_stratified(items: Sequence[Item], labels: Sequence[str]) -> tuple[list[Item], list[Item]]:
    """Hold out a random sample that has the label distribution of all items.

    Args:
        items: The items to split.
        labels: The label of each item. Each label needs at least two items.

    Returns:
        The training items and the test items.
    """
    test_count = max(math.ceil(len(items) * _TEST_FRACTION), len(set(labels)))
    train_items, test_items = train_test_split(items, test_size=test_count, stratify=labels, random_state=_SEED)
    return train_items, test_items


def split_passages(sentences: Sequence[Sentence]) -> tuple[list[Sentence], list[Sentence]]:
    """Hold out random passages of consecutive sentences.

    Args:
        sentences: The sentences of a corpus, in order.

    Returns:
        The training sentences and the test sentences. Each passage starts a document, so that sentences of different
        passages are never treated as consecutive.
    """
    passages: list[list[Sentence]] = []
    for sentence in sentences:
        if sentence.starts_document or not passages or len(passages[-1]) == _MAX_PASSAGE_SENTENCES:
            passages.append([sentence._replace(starts_document=True)])
        else:
            passages[-1].append(sentence)
    train_passages, test_passages = split_randomly(passages)
    return list(itertools.chain.from_iterable(train_passages)), list(itertools.chain.from_iterable(test_passages))


def create_stratified_folds(labels: Sequence[str] | np.ndarray, fold_count: int) -> list[Fold]:
    """Create cross-validation folds that have the same label distribution.

    Args:
        labels: The label of each row.
        fold_count: The number of folds.

    Returns:
        For each fold, the row indices of the training set and of the test set.
    """
    return list(StratifiedKFold(fold_count, shuffle=True, random_state=_SEED).split(labels, labels))


def create_grouped_folds(groups: Sequence[Hashable], fold_count: int, group_name: str) -> list[Fold]:
    """Create cross-validation folds that never split a group.

    Args:
        groups: The group of each row.
        fold_count: The number of folds.
        group_name: What the error message calls the groups, such as "lemmas".

    Returns:
        For each fold, the row indices of the training set and of the test set.
    """
    group_count = len(set(groups))
    if group_count < fold_count:
        raise InputError(
            f"{fold_count} folds need {fold_count} different {group_name}, and the data has {group_count}."
        )
    return list(GroupKFold(fold_count, shuffle=True, random_state=_SEED).split(groups, groups=groups))
