"""Finding a model by name, against a stand-in for the hub client."""

import shutil

import pytest

from braze.errors import MissingFileError, ModelError
from braze.llm.sources.hub import locate
from tests.llm.checkpoints import edit_json, write_checkpoint


@pytest.fixture
def remote(tmp_path):
    return write_checkpoint(tmp_path / "remote", shards=2)


@pytest.fixture
def fetched(tmp_path, remote, monkeypatch):
    repository, names = tmp_path / "models--org--model", []

    def snapshot_download(name, allow_patterns):
        if name != "org/model":
            raise OSError("404")
        snapshot = repository / "snapshots" / "abc"
        snapshot.mkdir(parents=True, exist_ok=True)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / "main").write_text("abc")
        for file in remote.iterdir():
            if file.name in allow_patterns:
                names.append(file.name)
                shutil.copy(file, snapshot)
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    return names


def test_only_data_is_fetched_and_only_while_some_is_missing(remote, fetched):
    wanted = {file.name for file in remote.iterdir()}
    for name in ("pytorch_model.bin", "modeling.py", "consolidated.safetensors"):
        (remote / name).touch()
    folder = locate("org/model")
    assert set(fetched) == wanted

    fetched.clear()
    assert locate("org/model") == folder
    assert not fetched

    (folder / "model-1.safetensors").unlink()
    assert (locate("org/model") / "model-1.safetensors").exists()


def test_an_unknown_architecture_is_refused_before_its_weights_are_fetched(remote, fetched):
    edit_json(remote / "config.json", model_type="mamba")
    with pytest.raises(ModelError, match="mamba"):
        locate("org/model")
    assert not any(name.endswith(".safetensors") for name in fetched)


@pytest.mark.usefixtures("fetched")
def test_an_unknown_name():
    with pytest.raises(MissingFileError, match=r"org/absent is not a folder.*404"):
        locate("org/absent")
