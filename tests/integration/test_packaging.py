"""The package as users install it, outside the checkout."""

import os
import shutil
import subprocess

import pytest

from support.helpers import FAST_TRAINING_ARGUMENTS, ROOT, format_flags, load_weights, run_python


@pytest.mark.parametrize("install_method", ["wheel", "git"])
def test_an_installed_copy_pretrains(install_method, corpus, tmp_path):
    project = tmp_path / "project"
    site_packages = tmp_path / "site_packages"
    shutil.copytree(ROOT / "src", project / "src", ignore=shutil.ignore_patterns("*.egg-info", "__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    if install_method == "wheel":
        run_python("-m", "build", "--no-isolation", project)
        [source] = project.glob("dist/*.whl")
    else:
        for command in (
            "init",
            "add .",
            "-c user.name=test -c user.email=test@example.com commit --no-gpg-sign -m test",
        ):
            subprocess.run(["git", *command.split()], cwd=project, check=True, capture_output=True)
        source = f"git+{project.as_uri()}"
    run_python(
        "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", site_packages, source
    )
    assert (site_packages / "rce_hf/py.typed").exists()

    # A checkpoint contains the code that wrote them, so this line shows which copy ran.
    with (site_packages / "rce_hf/model/configuration_rce.py").open("a") as file:
        file.write("# installed copy\n")
    command = [
        site_packages / "bin/rce-hf",
        "pretrain",
        corpus,
        "--output_dir",
        "model",
        *format_flags(FAST_TRAINING_ARGUMENTS),
    ]
    run_python(*command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site_packages)})
    assert (tmp_path / "model/configuration_rce.py").read_text().endswith("# installed copy\n")
    assert all(value.isfinite().all() for value in load_weights(tmp_path / "model").values())


@pytest.mark.parametrize(
    ("code", "module_name"),
    [
        ("import rce_hf_cli; rce_hf_cli.main(['--help'])", "torch"),
        ("import rce_hf; rce_hf.WordVectors", "transformers.trainer"),
    ],
)
def test_slow_modules_are_imported_lazily(code, module_name):
    exit_hook = f"import atexit, sys; atexit.register(lambda: print({module_name!r} in sys.modules))"
    assert run_python("-c", f"{exit_hook}; {code}").endswith("False\n")
