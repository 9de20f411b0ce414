import os
from pathlib import Path

# Set before the libraries read them. The tests need no network, and do not use the user's cache.
os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=str(Path(__file__).parent.parent / ".pytest_cache/huggingface"))
# The models here are too small to gain from threads, which contend on a busy machine.
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch

import rce_hf
from support.helpers import FAST_TRAINING_ARGUMENTS, write_python_docs
from support.source_models import save_source_model

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data():
    """The directory of real data, which is not part of the repository."""
    if not os.environ.get("RCE_DATA"):
        pytest.skip("RCE_DATA is not set")
    return Path(os.environ["RCE_DATA"])


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_python_docs(tmp_path_factory.mktemp("corpus") / "docs.txt", topics=25)


@pytest.fixture(scope="session")
def source(corpus, tmp_path_factory):
    """The directory of a transformers classifier, for alignment."""
    return save_source_model(tmp_path_factory.mktemp("source"), corpus)


@pytest.fixture(scope="session")
def pretrained(corpus, tmp_path_factory):
    """The directory of a small model that was pretrained for 300 steps."""
    directory = tmp_path_factory.mktemp("pretrained") / "docs-model"
    settings = FAST_TRAINING_ARGUMENTS | {
        "max_steps": 300,
        "per_device_train_batch_size": 16,
        "learning_rate": 5e-3,
        "eval_steps": 300,
    }
    rce_hf.pretrain(corpus, directory, **settings)
    return directory
