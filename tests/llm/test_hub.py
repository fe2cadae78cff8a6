"""Finding a model by name: the real hub client, against a hub on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
import torch
from huggingface_hub import constants, hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError

from braze.errors import ArgumentError, BrazeWarning, MissingFileError, ModelError
from braze.llm.cache.sizing import Capacity
from braze.llm.loading import LoadOptions, ModelFiles
from braze.llm.models import read_config
from braze.llm.sources.hub import locate
from braze.llm.sources.source import open_source
from tests.llm.checkpoints import edit_json, write_checkpoint
from tests.llm.gguf_files import small_llama

NAME = "org/model"
OPTIONAL = [
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
]
NOT_IN_THE_MODEL = [
    "chat_template.json",
    "modules.json",
    "additional_chat_templates/tool_use.jinja",
    "preprocessor_config.json",
    "processor_config.json",
    "quantize_config.json",
]

pytestmark = pytest.mark.filterwarnings("error::braze.errors.BrazeWarning")


def sha1(data):
    return hashlib.sha1(data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        if f"/{NAME}/" not in path:
            return self.reply(404, X_Error_Code="RepoNotFound")
        route, revision, *name = path.split(f"/{NAME}/")[1].split("/")
        commit = [*hub.commits][-1] if revision == "main" else revision
        if commit not in hub.commits:
            return self.reply(404, X_Error_Code="RevisionNotFound")
        files = hub.commits[commit]
        if route == "revision":
            return self.reply(200, json.dumps({"id": NAME, "sha": commit}).encode())
        if route == "tree":
            listing = [
                {"type": "file", "path": file, "size": len(data), "oid": sha1(data)}
                for file, data in files.items()
            ]
            return self.reply(200, json.dumps(listing).encode())
        if (data := files.get("/".join(name))) is None:
            return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        if part := self.headers["Range"]:
            first, last = part.removeprefix("bytes=").split("-")
            return self.reply(206, data[int(first) : int(last) + 1])
        if self.command == "GET":
            hub.sent.add("/".join(name))
        return self.reply(200, data, ETag=sha1(data), X_Repo_Commit=commit)

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    request_queue_size = 32

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.commits, self.requests, self.sent = folder, {}, [], set()

    def commit(self):
        """Publish the folder as it is now, and return its files."""
        files = {
            file.relative_to(self.folder).as_posix(): file.read_bytes()
            for file in self.folder.rglob("*")
            if file.is_file()
        }
        self.commits[sha1(b"%d" % len(self.commits))] = files
        return files


@pytest.fixture
def hub(tmp_path, monkeypatch):
    folder = write_checkpoint(tmp_path / "remote", shards=2)
    for name in OPTIONAL:
        (folder / name).write_text(json.dumps({"name": name}))
    with Hub(folder) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("braze.errors._warned", set())
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def check_config(path):
    read_config(open_source(path))


def go_offline():
    constants.HF_HUB_OFFLINE = True  # The fixture puts it back.


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def fetch_one_by_one(names):
    for name in names:
        hf_hub_download(NAME, name)


def fetch_by_pattern(names):
    snapshot_download(NAME, allow_patterns=list(names))


def test_only_data_is_fetched_and_only_while_some_is_missing(hub):
    wanted = contents(hub.folder)
    for name in ("pytorch_model.bin", "modeling.py", "consolidated.safetensors"):
        (hub.folder / name).write_text(name)
    hub.commit()
    folder = locate(NAME)
    assert contents(folder) == wanted

    (folder / "model-1.safetensors").unlink()
    assert contents(locate(NAME)) == wanted

    hub.requests.clear()
    assert locate(NAME) == folder
    assert not hub.requests
    go_offline()
    assert locate(NAME) == folder


@pytest.mark.parametrize("other_tool", [fetch_one_by_one, fetch_by_pattern])
@pytest.mark.parametrize("skipped", [*OPTIONAL, "model.safetensors.index.json"])
def test_what_another_tool_skipped_is_fetched_from_the_same_commit(hub, other_tool, skipped):
    files = hub.commit()
    other_tool(files.keys() - {skipped})
    (hub.folder / skipped).write_text("newer")
    hub.commit()
    hub.sent.clear()
    assert contents(locate(NAME)) == files
    assert hub.sent == {skipped}

    hub.requests.clear()
    locate(NAME)
    assert not hub.requests


@pytest.mark.parametrize("other_tool", [fetch_one_by_one, fetch_by_pattern])
def test_a_commit_that_is_gone_gives_way_to_the_latest(hub, other_tool):
    other_tool(hub.commit().keys() - {"chat_template.jinja"})
    files = hub.commit()
    del hub.commits[next(iter(hub.commits))]
    with pytest.warns(BrazeWarning, match="no longer has the cached commit"):
        assert contents(locate(NAME)) == files


def test_offline_a_file_known_to_be_skipped_is_an_error(hub):
    fetch_by_pattern(hub.commit().keys() - {"chat_template.jinja"})
    go_offline()
    with pytest.raises(MissingFileError, match=r"lacks chat_template\.jinja; .* \S+snapshots"):
        locate(NAME)


def test_offline_the_files_that_may_have_been_skipped_are_named(hub):
    files = hub.commit()
    fetch_one_by_one(files)
    for name in NOT_IN_THE_MODEL[1:]:
        with pytest.raises(EntryNotFoundError):
            hf_hub_download(NAME, name)
    go_offline()
    with pytest.warns(BrazeWarning, match=r"has chat_template\.json; using"):
        folder = locate(NAME)
    assert contents(folder) == files

    (folder / "model-1.safetensors").unlink()
    with pytest.raises(MissingFileError, match=r"cannot be reached.*model-1\.safetensors"):
        locate(NAME)


def test_the_check_refuses_before_any_weight_is_fetched_and_sees_a_later_fix(hub):
    edit_json(hub.folder / "config.json", model_type="mamba")
    hub.commit()
    with pytest.raises(ModelError, match="mamba"):
        locate(NAME, check_config)
    assert not any(name.endswith(".safetensors") for name in hub.sent)

    edit_json(hub.folder / "config.json", model_type="llama")
    assert hub.commit() == contents(locate(NAME, check_config))


def test_the_weights_are_of_the_commit_that_was_checked(hub):
    files = hub.commit()
    (hub.folder / "model-0.safetensors").write_text("newer")
    assert contents(locate(NAME, lambda _: hub.commit())) == files


def test_the_check_sees_a_cached_model_and_a_folder_by_their_absolute_paths(hub, monkeypatch):
    hub.commit()
    monkeypatch.chdir(hub.folder.parent)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", "relative")
    seen = []
    assert [locate(model, seen.append) for model in (NAME, NAME, "remote")] == seen
    assert all(folder.is_absolute() for folder in seen)


@pytest.mark.parametrize("absent", ["config.json", "tokenizer.json"])
def test_a_model_without_a_needed_file_is_refused_before_its_weights(hub, absent):
    (hub.folder / absent).unlink()
    hub.commit()
    with pytest.raises(MissingFileError, match=f"has no {absent}"):
        locate(NAME)
    assert not any(name.endswith(".safetensors") for name in hub.sent)


def test_a_name_in_the_index_is_no_pattern(hub):
    shutil.move(hub.folder / "model-0.safetensors", hub.folder / "pytorch_model.bin")
    edit_json(hub.folder / "model.safetensors.index.json", weight_map={"lm_head.weight": "*"})
    hub.commit()
    with pytest.raises(MissingFileError, match=r"has no \*"):
        locate(NAME)
    assert "pytorch_model.bin" not in hub.sent


@pytest.mark.usefixtures("hub")
def test_an_unknown_name():
    with pytest.raises(MissingFileError, match=r"org/absent is not a folder.*404"):
        locate("org/absent")


def publish_gguf(hub, *names, architecture="llama"):
    """Make the repository these GGUF files, and the stub of a config that such ones often have."""
    shutil.rmtree(hub.folder)
    file = small_llama()
    file.architecture = architecture
    for name in names:
        (hub.folder / name).parent.mkdir(parents=True, exist_ok=True)
        file.metadata["general.name"] = name
        file.write(hub.folder / name, split_max_tensors=8 if "/" in name else 0)
    (hub.folder / "config.json").write_text('{"model_type": "llama"}')
    hub.commit()


GGUFS = ("m-BF16.gguf", "m-IQ4_XS.gguf", "m-Q4_K_M.gguf", "m.q8_0.gguf", "mmproj-F16.gguf")


@pytest.mark.parametrize(
    ("names", "tag", "chosen"),
    [
        (GGUFS, ":Q8_0", "m.q8_0.gguf"),
        (GGUFS, ":iq4_xs", "m-IQ4_XS.gguf"),
        (GGUFS, ":m-BF16.gguf", "m-BF16.gguf"),
        (GGUFS, "", "m-Q4_K_M.gguf"),
        (("a-Q2_K.gguf", "a-Q8_0.gguf"), "", "a-Q8_0.gguf"),
        (("mmproj.gguf", "only.gguf"), "", "only.gguf"),
    ],
)
def test_one_gguf_is_fetched_and_then_the_hub_is_asked_nothing(hub, names, tag, chosen):
    publish_gguf(hub, *names)
    path = locate(NAME + tag, check_config)
    assert path.read_bytes() == (hub.folder / chosen).read_bytes()
    assert hub.sent - {"config.json"} == {chosen}
    hub.requests.clear()
    assert locate(NAME + tag) == path
    assert not hub.requests


def test_every_part_of_a_split_gguf_is_fetched(hub):
    publish_gguf(hub, "m-Q4_0.gguf", "Q8_0/m-Q8_0.gguf")
    path = locate(f"{NAME}:Q8_0", check_config)
    assert hub.sent == {f"Q8_0/m-Q8_0-0000{part}-of-00003.gguf" for part in (1, 2, 3)}
    path.with_name("m-Q8_0-00002-of-00003.gguf").unlink()
    assert locate(f"{NAME}:Q8_0", check_config) == path


@pytest.mark.parametrize("tag", ["F16", "Q4_K", "Q4.K.M"])
def test_an_unknown_tag_lists_those_there_are(hub, tag):
    publish_gguf(hub, *GGUFS)
    with pytest.raises(MissingFileError, match=r"it has BF16, IQ4_XS, Q4_K_M, q8_0$"):
        locate(f"{NAME}:{tag}")
    assert not hub.sent


def test_a_tag_that_fits_several_files_says_which_it_took(hub):
    publish_gguf(hub, "a-Q4_0.gguf", "b-Q4_0.gguf")
    with pytest.warns(BrazeWarning, match=r"using a-Q4_0\.gguf.*model:b-Q4_0\.gguf"):
        assert locate(f"{NAME}:Q4_0").name == "a-Q4_0.gguf"


def test_an_unknown_gguf_architecture_is_refused_before_the_download(hub):
    publish_gguf(hub, "m-Q4_0.gguf", architecture="mamba")
    with pytest.raises(ModelError, match=r"m-Q4_0\.gguf: unknown architecture 'mamba'"):
        locate(f"{NAME}:Q4_0")
    assert not hub.sent


def test_a_gguf_from_another_tool_or_an_earlier_commit_serves_offline(hub):
    publish_gguf(hub, "m-Q4_0.gguf")
    fetch_one_by_one(["m-Q4_0.gguf"])
    publish_gguf(hub, "m-Q8_0.gguf", "m-Q6_K.gguf")
    locate(f"{NAME}:Q8_0")
    go_offline()
    assert [locate(f"{NAME}:{tag}").name for tag in ("Q4_0", "Q8_0")] == [
        "m-Q4_0.gguf",
        "m-Q8_0.gguf",
    ]
    with pytest.raises(MissingFileError, match="could not be fetched"):
        locate(f"{NAME}:Q6_K")


def test_safetensors_win_unless_a_tag_is_given(hub):
    small_llama().write(hub.folder / "m-Q4_K_M.gguf")
    hub.commit()
    assert locate(f"{NAME}:Q4_K_M").is_file()
    assert locate(NAME).is_dir()


@pytest.mark.parametrize("tag", ["", ":Q4_0"])
def test_a_revision_is_that_commit_whatever_else_is_cached(hub, tag):
    small_llama().write(hub.folder / "m-Q4_0.gguf")
    hub.commit()
    hub.commit()
    first, latest = hub.commits
    assert latest in locate(NAME + tag).parts
    assert first in locate(NAME + tag, revision=first).parts
    hub.requests.clear()
    assert first in locate(NAME + tag, revision=first).parts
    assert not hub.requests
    with pytest.raises(MissingFileError, match="could not be fetched"):
        locate(NAME + tag, revision="v2")
    for model, revision in ((NAME, "../main"), (hub.folder, first)):
        with pytest.raises(ArgumentError, match="revision"):
            locate(model, revision=revision)


def test_code_is_fetched_on_request_and_before_the_check(hub):
    (hub.folder / "modeling.py").write_text("")
    hub.commit()
    locate(NAME, lambda folder: (folder / "modeling.py").read_text(), with_code=True)


def test_a_tokenizer_from_another_model_brings_no_weights(hub, tmp_path):
    (hub.folder / "added_tokens.json").unlink()
    hub.commit()
    folder = write_checkpoint(tmp_path / "own", eos_token_id=7)
    (folder / "tokenizer.json").unlink()
    arguments = torch.device("cpu"), Capacity(None, None, True), (1, 1, 1), None
    tokenizer = ModelFiles(folder, *arguments, LoadOptions(tokenizer=NAME)).tokenizer
    assert 7 in tokenizer.eos_ids
    assert tokenizer.decode(tokenizer.encode("hi")) == "hi"
    assert not any(name.endswith(".safetensors") for name in hub.sent)


def test_the_modules_of_a_pooling_model_are_fetched_once(hub):
    (hub.folder / "modules.json").write_text(json.dumps([{"type": "Dense", "path": "2_Dense"}]))
    (hub.folder / "2_Dense").mkdir()
    wanted = {"2_Dense/config.json", "2_Dense/model.safetensors", "sentence_bert_config.json"}
    for name in (*wanted, "2_Dense/pytorch_model.bin"):
        (hub.folder / name).write_text(name)
    hub.commit()
    folder = locate(NAME)
    assert wanted <= hub.sent
    assert "2_Dense/pytorch_model.bin" not in hub.sent
    go_offline()
    assert locate(NAME) == folder
    (folder / "sentence_bert_config.json").unlink()
    with pytest.raises(MissingFileError, match=r"sentence_bert_config|could not be fetched"):
        locate(NAME)
