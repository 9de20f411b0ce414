"""The examples in the README and docs/ run unmodified, on small input files and with shortened training."""

import ast
import configparser
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import datasets
import pytest
import torch
import transformers
import write_flag_reference
from accelerate.commands.launch import launch_command_parser

import rce_hf
from rce_hf.alignment import command as alignment_command
from rce_hf.pretraining import command as pretraining_command
from rce_hf.vector_training import command as vector_command
from rce_hf_cli import main
from support.helpers import FAST_TRAINING_ARGUMENTS, FAST_VECTOR_ARGUMENTS, ROOT
from support.source_models import FAST_ALIGNMENT_ARGUMENTS

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCE_MODEL_NAMES = ("my-classifier", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
CONLLU = "1 the _ DET _ _ 2 det _ _\n2 class _ NOUN _ Number=Sing 0 root _ _\n\n".replace(" ", "\t") * 4
LABELED_CSV = "label,text\nO,the function\nB-X,an object\n"
INPUT_FILES = {
    "faroese.txt": "Hetta er ein setningur. Hetta er ein annar.",
    "icelandic/saga.txt": "Þetta er setning. Þetta er önnur.",
    "pairs.tsv": "correct\tmisspelt\nfunction\tfuncion\n",
    "categories.tsv": "".join(f"{category}\t{category}{number}\n" for category in "ab" for number in range(5)),
    "train.csv": LABELED_CSV,
    "test.csv": LABELED_CSV,
    "train.conllu": CONLLU,
    "test.conllu": CONLLU,
}
FAST_ARGUMENTS_BY_MODULE = {
    pretraining_command: FAST_TRAINING_ARGUMENTS,
    vector_command: FAST_VECTOR_ARGUMENTS,
    alignment_command: FAST_ALIGNMENT_ARGUMENTS,
}
# The value of --output or --output_dir, or the output directory in a call of `pretrain` or `align`.
OUTPUT_NAME_PATTERN = re.compile(r'(?:--output(?:_dir)? |(?:pretrain|align)\(.*?, (?:None, )?")([\w.-]+)')


def find_code_blocks(page):
    """Return the language and the code of each shell or Python block."""
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def prerequisite_directory(corpus, pretrained, source, tmp_path_factory):
    """The models and files that an example may need from another page."""
    directory = tmp_path_factory.mktemp("prerequisites")
    shutil.copytree(pretrained, directory / "my-model")
    vectors = rce_hf.train_vectors(corpus, directory / "my-vectors", **FAST_VECTOR_ARGUMENTS)
    vectors.save_word2vec_format(directory / "my-vectors.vec")
    rce_hf.align(source, None, directory / "robust-model", **FAST_ALIGNMENT_ARGUMENTS)
    return directory


def resolve_with_defaults(resolve_options, defaults, overrides):
    return resolve_options(defaults | overrides)


@pytest.fixture
def working_directory(corpus, source, tmp_path, monkeypatch):
    """Change into a directory with the examples' inputs, shorten training, and mock the Hub's data sets."""
    for module, fast_arguments in FAST_ARGUMENTS_BY_MODULE.items():
        resolve_options = partial(resolve_with_defaults, module.resolve_options, fast_arguments)
        monkeypatch.setattr(module, "resolve_options", resolve_options)
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: [{"text": INPUT_FILES["faroese.txt"]}])
    monkeypatch.chdir(tmp_path)
    shutil.copy(corpus, "corpus.txt")
    for name, text in INPUT_FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8")
    for name in SOURCE_MODEL_NAMES:
        shutil.copytree(source, name)
    # An example changes the verbosity of the whole process.
    verbosity = transformers.logging.get_verbosity()
    yield tmp_path
    transformers.logging.set_verbosity(verbosity)


def copy_prerequisites(example, output_names, prerequisite_directory):
    """Copy the prerequisites that `example` reads into the current directory, and remove those that it writes."""
    for path in prerequisite_directory.iterdir():
        if path.name in output_names:
            # Examples that write the same directory are alternatives.
            shutil.rmtree(path.name, ignore_errors=True)
        elif path.name in example and not Path(path.name).exists():
            copy_path = shutil.copytree if path.is_dir() else shutil.copy
            copy_path(path, path.name)


def run_python_example(code):
    """Run `code`. An expression that is followed by a comment with a list or string literal must have that value."""
    namespace = {}
    lines = code.splitlines()
    for statement in ast.parse(code).body:
        expected_literal = re.search(r"  # ([\['].*[\]'])$", lines[statement.end_lineno - 1])
        if expected_literal:
            assert eval(ast.unparse(statement), namespace) == ast.literal_eval(expected_literal[1])
        else:
            exec(ast.unparse(statement), namespace)


def read_extras():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    return {name: requirements.split() for name, requirements in setup["options.extras_require"].items()}


def run_rce_command(arguments):
    if "--help" not in arguments:
        main(arguments)
        return
    with pytest.raises(SystemExit, match=r"^0$"):
        main(arguments)


def check_benchmark_script(name, flags):
    """Check that the script imports and has the sections in `flags`. Running it would take hours."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "benchmarks")
        patch.setattr(sys, "argv", [name, *flags.split()])
        sections = {}
        try:
            sections = runpy.run_path(ROOT / f"benchmarks/{name}.py").get("SECTIONS", {})
        except ModuleNotFoundError as error:
            assert error.name in read_extras()["benchmarks"]
        run_sections = runpy.run_path(ROOT / "benchmarks/common.py")["run_sections"]
        run_sections(dict.fromkeys(sections, lambda: None))


def check_make_command(arguments):
    """Check that the target exists, and check each benchmark script that it would run."""
    dry_run = subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, capture_output=True, text=True, check=True)
    if "benchmarks" not in arguments:
        return
    names, flags = re.search(r"for name in (.*); do .* benchmarks/\$name\.py (.*)\|\|", dry_run.stdout).groups()
    for argument in arguments[1:]:
        assert argument.partition("=")[2] in (names, flags.strip())
    for name in names.split():
        check_benchmark_script(name, flags)


def check_pip_command(arguments):
    """Check that the command installs one of the project's extras, by its name or by its packages."""
    extras = read_extras()
    valid_requirements = [*extras.values(), *([f".[{name}]"] for name in extras)]
    assert arguments[0] == "install"
    assert arguments[1:] in valid_requirements


def run_accelerate_command(arguments):
    """Run the launched command in this process. test_distributed.py covers several processes."""
    launch_arguments = launch_command_parser().parse_args(arguments[1:])
    assert (ROOT / launch_arguments.config_file).is_file()
    assert launch_arguments.module
    assert launch_arguments.training_script == "rce_hf"
    main(launch_arguments.training_script_args)


def run_sbatch_command(arguments):
    """Run the script's command in this process. test_gpu_commands.py runs the script itself."""
    assert (ROOT / arguments[0]).is_file()
    main(["pretrain", *arguments[1:]])


def check_source_command(arguments):
    assert f"BIN := {arguments[0].removesuffix('/activate')}\n" in (ROOT / "Makefile").read_text()


SHELL_COMMANDS = {
    "rce-hf": run_rce_command,
    "make": check_make_command,
    "pip": check_pip_command,
    "accelerate": run_accelerate_command,
    "sbatch": run_sbatch_command,
    "source": check_source_command,
}


def run_shell_example(line):
    command, *arguments = shlex.split(re.sub(r"^RCE_DATA=\S+ ", "", line), comments=True)
    SHELL_COMMANDS[command](arguments)


@pytest.mark.parametrize("page", [page for page in PAGES if find_code_blocks(page)], ids=lambda page: page.name)
def test_examples_run(page, prerequisite_directory, working_directory):
    for language, code in find_code_blocks(page):
        run_example = run_python_example if language == "python" else run_shell_example
        examples = [code] if language == "python" else code.splitlines()
        for example in examples:
            output_names = OUTPUT_NAME_PATTERN.findall(example)
            copy_prerequisites(example, output_names, prerequisite_directory)
            # Compiling takes minutes, and test_static_shapes.py and test_accelerators.py cover it.
            with torch.compiler.set_stance("force_eager"):
                run_example(example)
            assert all((working_directory / name).exists() for name in output_names)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "model_cards/README.md"], ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            assert anchor in list_anchors(target)


def test_readme_links_to_every_page():
    linked_names = re.findall(r"\]\(docs/([\w-]+\.md)\)", (ROOT / "README.md").read_text(encoding="utf-8"))
    assert set(linked_names) == {page.name for page in ROOT.glob("docs/*.md")}


@pytest.mark.parametrize("page_name", ["compatibility.md", "fine-tuning.md", "model.md"])
def test_referenced_python_files_exist(page_name):
    text = (ROOT / "docs" / page_name).read_text(encoding="utf-8")
    for name in re.findall(r"`([\w/]+\.py)`", text):
        assert any(ROOT.glob(name)) or any(ROOT.glob(f"examples/{name}")) or any(ROOT.glob(f"tests/*/{name}")), name


def test_flag_reference_is_current():
    actual = write_flag_reference.PAGE_PATH.read_text(encoding="utf-8")
    assert actual == write_flag_reference.render_page(), "Run python scripts/write_flag_reference.py."
