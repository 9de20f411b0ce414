"""Uploads are private unless the user passes `private=False`."""

import json

import pytest

from support.helpers import FAST_VECTOR_ARGUMENTS, run_python
from support.mock_hub import get_client_environment, run_mock_hub

UPLOADERS = ["command", "model.push", "model.save", "tokenizer.push", "tokenizer.save", "config.push", "config.save"]
UPLOAD_SCRIPT = """
import json, sys
from pathlib import Path
import rce_hf

corpus, settings_json, *uploaders = sys.argv[1:]
settings = json.loads(settings_json)
model = rce_hf.RCEModel(rce_hf.RCEConfig(backbone=None, use_memory=False))
objects = {"model": model, "tokenizer": rce_hf.RCETokenizer(), "config": model.config}

def upload_object(uploader, name, **options):
    object_name, _, method = uploader.partition(".")
    if uploader == "command":
        flags = {"push_to_hub": True, "hub_model_id": name, "hub_private_repo": options.get("private")}
        rce_hf.train_vectors(iter([Path(corpus).read_text()[:2000]]), name, **settings, **flags)
    elif method == "push":
        objects[object_name].push_to_hub(name, **options)
    else:
        objects[object_name].save_pretrained(name, push_to_hub=True, repo_id=name, **options)

errors = {}
for uploader in uploaders:
    upload_object(uploader, f"default/{uploader}")
    upload_object(uploader, f"public/{uploader}", private=False)
    try:
        upload_object(uploader, f"existing/{uploader}")
    except (PermissionError, rce_hf.InputError) as error:
        errors[uploader] = str(error)

Path("stale/command").mkdir(parents=True)
Path("stale/command/README.md").write_text("private notes")
settings["overwrite_output_dir"] = True
upload_object("command", "stale/command", private=False)
print(json.dumps(errors))
"""


@pytest.fixture(scope="module")
def hub(corpus, tmp_path_factory):
    directory = tmp_path_factory.mktemp("uploads")
    with run_mock_hub() as server:
        server.repositories = {f"existing/{uploader}": {} for uploader in UPLOADERS}
        server.repositories["stale/command"] = {"special_tokens_map.json": b"{}", "LICENSE": b"user file"}
        server.is_private = dict.fromkeys(server.repositories, False)
        environment = get_client_environment(server, directory / "cache")
        settings = json.dumps(FAST_VECTOR_ARGUMENTS | {"max_steps": 1})
        output = run_python("-c", UPLOAD_SCRIPT, corpus, settings, *UPLOADERS, cwd=directory, env=environment)
    server.errors = json.loads(output.splitlines()[-1])
    return server


@pytest.mark.parametrize("uploader", UPLOADERS)
def test_a_new_repository_is_public_only_on_request(uploader, hub):
    assert hub.is_private[f"default/{uploader}"]
    assert not hub.is_private[f"public/{uploader}"]
    assert hub.repositories[f"default/{uploader}"].keys() == hub.repositories[f"public/{uploader}"].keys() != set()


@pytest.mark.parametrize("uploader", UPLOADERS)
def test_an_existing_public_repository_is_rejected_by_default(uploader, hub):
    assert hub.repositories[f"existing/{uploader}"] == {}
    assert "is public" in hub.errors[uploader]


def test_a_command_uploads_its_own_card_and_removes_stale_files(hub):
    files = hub.repositories["stale/command"]
    assert files.keys() == {*hub.repositories["default/command"], "LICENSE"}
    assert b"Rich Character" in files["README.md"]
