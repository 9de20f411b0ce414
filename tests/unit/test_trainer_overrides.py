"""Private methods of `Trainer` can change in any release of transformers, so each override is listed and pinned."""

import importlib
import inspect
import pkgutil

import pytest
from transformers import Trainer

import rce_hf

EXPECTED_OVERRIDES = {
    # No argument or callback replaces the base class's traversal of all modules at every step.
    "SafeTrainer._clip_grad_norm",
    # `train(resume_from_checkpoint=...)` restores the step only together with this call.
    "SafeTrainer._load_from_checkpoint",
    # The "group_by_length" strategy would measure a multiple-choice example by its number of choices.
    "_LengthGroupedTrainer._get_train_sampler",
}


def find_subclasses(base_class):
    return {
        descendant for subclass in base_class.__subclasses__() for descendant in (subclass, *find_subclasses(subclass))
    }


def find_private_overrides(trainer_class):
    """Include the methods that a class inherits from a mixin."""
    return {
        f"{owner.__name__}.{name}": method
        for owner in trainer_class.__mro__
        if owner not in Trainer.__mro__
        for name, method in vars(owner).items()
        if name.startswith("_") and not name.endswith("__") and hasattr(Trainer, name)
    }


def list_parameters(method):
    return [(name, value.kind, value.default) for name, value in inspect.signature(method).parameters.items()]


@pytest.fixture(scope="module")
def overrides():
    for module in pkgutil.walk_packages(rce_hf.__path__, "rce_hf."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
    methods = {}
    for subclass in find_subclasses(Trainer):
        if subclass.__module__.startswith("rce_hf."):
            methods |= find_private_overrides(subclass)
    return methods


def test_exactly_the_listed_private_methods_are_overridden(overrides):
    assert set(overrides) == EXPECTED_OVERRIDES


@pytest.mark.parametrize("name", sorted(EXPECTED_OVERRIDES))
def test_an_override_has_the_signature_of_the_base_method(name, overrides):
    base_method = getattr(Trainer, name.partition(".")[2])
    assert list_parameters(overrides[name]) == list_parameters(base_method)
