import configparser
import sys

import pytest
from packaging.requirements import Requirement

from rce_hf import InputError
from rce_hf.utils.extras import _MODULES_BY_EXTRA, require_extra
from support.helpers import ROOT

DEVELOPMENT_EXTRAS = {"benchmarks", "dev"}


def test_the_table_of_extras_matches_setup_cfg():
    setup_config = configparser.ConfigParser()
    setup_config.read(ROOT / "setup.cfg", encoding="utf-8")
    expected = {
        extra: {Requirement(line).name for line in requirements.strip().splitlines()}
        for extra, requirements in setup_config["options.extras_require"].items()
        if extra not in DEVELOPMENT_EXTRAS
    }
    assert {extra: set(distributions) for extra, distributions in _MODULES_BY_EXTRA.items()} == expected


@pytest.mark.parametrize("extra", _MODULES_BY_EXTRA)
def test_an_installed_extra_passes_the_check(extra):
    require_extra(extra, "This test")


@pytest.mark.parametrize("missing_module", ["PIL", "matplotlib"])
def test_the_error_names_the_extra_and_its_distributions(missing_module, monkeypatch):
    # The import system treats a module whose entry is None as missing.
    monkeypatch.setitem(sys.modules, missing_module, None)
    with pytest.raises(InputError, match=r"^Rendering needs the 'glyphs' extra: pip install pillow matplotlib$"):
        require_extra("glyphs", "Rendering")
