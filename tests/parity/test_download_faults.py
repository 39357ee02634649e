"""Servers that fail, lie or refuse, and disks that are full. Every server is a mock, and every token is made up."""

import json
import subprocess
import threading
import time
from dataclasses import replace

import pytest

from hub_user import User
from mock_hub import NAME, WEIGHTS, MockHub, Reply, error

DOWNLOAD = f"download {NAME}"
LISTING = "/revision/main"
TOKEN = "hf_MadeUpForThisTest"
ALWAYS = 1000


def cut_after(count):
    return lambda reply: replace(reply, sent=count)


def corrupt(reply):
    return replace(reply, body=reply.body[:-1] + bytes([reply.body[-1] ^ 1]))


def with_headers(**headers):
    return lambda reply: replace(reply, headers=reply.headers | {k.replace("_", "-"): v for k, v in headers.items()})


def ranges(hub):
    return [request.headers.get("Range") for request in hub.transfers() if request.path.endswith(WEIGHTS)]


def test_a_transfer_that_breaks_goes_on_from_its_last_byte(user, hub, hub_files):
    hub.spoil(WEIGHTS, cut_after(1000))
    hub.spoil(WEIGHTS, lambda reply: replace(reply, body=reply.body[:500]))  # This one seems whole.
    user.download()
    assert user.cached() == hub_files
    assert ranges(hub) == [None, "bytes=1000-", "bytes=1500-"]


def test_failures_count_only_while_nothing_comes(user, hub, hub_files):
    for _ in range(2):
        hub.spoil(WEIGHTS, lambda _: Reply(503, b"", {"Retry-After": 0}), times=4)
        hub.spoil(WEIGHTS, cut_after(1000))
    user.download()
    assert user.cached() == hub_files


def test_a_server_may_ignore_the_range_or_send_a_wrong_one(user, hub, hub_files):
    hub.spoil(WEIGHTS, cut_after(1000))
    hub.spoil(WEIGHTS, with_headers(Content_Range="bytes 2000-2999/3000"))
    hub.spoil(WEIGHTS, lambda _: Reply(200, hub_files[WEIGHTS]))
    assert "checksum" not in user.run(DOWNLOAD)
    assert user.cached() == hub_files


def test_a_stalled_transfer_is_taken_up_again(user, hub, hub_files):
    hub.spoil(WEIGHTS, lambda reply: replace(reply, sent=1000, gate=threading.Event()))
    assert "nothing came for 0.5 s" in user.run(DOWNLOAD, HF_HUB_DOWNLOAD_TIMEOUT="0.5")
    assert (user.cached(), ranges(hub)[-1]) == (hub_files, "bytes=1000-")


@pytest.mark.parametrize("name", [WEIGHTS, "tokenizer.json"])
def test_a_file_with_a_wrong_checksum_never_enters_the_cache(user, hub, hub_files, name):
    hub.spoil(f"/{name}", corrupt, times=4)
    user.fail(DOWNLOAD, name, "wrong checksum")
    assert name not in user.cached()
    assert {path.read_bytes() for path in user.repository.glob("blobs/*")} < set(hub_files.values())
    assert "downloaded again" in user.run(DOWNLOAD)
    assert user.cached() == hub_files


def test_busy_servers_are_tried_again_after_the_time_that_they_ask_for(user, hub, hub_files):
    hub.spoil(LISTING, lambda _: Reply(429, b"", {"RateLimit": '"api";r=0;t=1'}))
    hub.spoil("config.json", lambda _: Reply(502), method="HEAD")
    hub.spoil(WEIGHTS, lambda _: Reply(403, b"the address has expired"))
    start = time.monotonic()
    assert "Retrying in 1 s" in user.run(DOWNLOAD)
    assert time.monotonic() - start > 1
    assert user.cached() == hub_files


def test_an_update_that_fails_leaves_the_name_with_its_whole_snapshot(user, hub, hub_files):
    user.download()
    hub.publish(NAME, hub_files | {WEIGHTS: b"newer"})
    hub.spoil(WEIGHTS, lambda _: Reply(500, b"", {"Retry-After": 0}), times=ALWAYS)
    user.fail(DOWNLOAD, "7 times in a row", "500", "try again")
    assert user.cached() == hub_files


def test_the_token_goes_to_the_hub_alone_and_is_never_shown(user, hub):
    (user.folder / "hf").mkdir()
    (user.folder / "hf/token").write_bytes(f"\ufeff{TOKEN}\r\n".encode())
    hub.spoil(LISTING, lambda _: Reply(500, b"", {"X-Error-Message": f"cannot handle {TOKEN}", "Retry-After": 0}))
    back = f"{hub.url}/files/{NAME}/{hub.main[NAME]}/{WEIGHTS}"
    hub.spoil(WEIGHTS, lambda _: Reply(302, b"", {"Location": back}))
    log = user.run(DOWNLOAD)
    assert "cannot handle" in log
    assert TOKEN not in log
    *first, to_storage, back_to_hub = hub.requests
    assert {request.headers.get("Authorization") for request in first} == {f"Bearer {TOKEN}"}
    assert (to_storage.server, back_to_hub.server) == ("storage", "hub")
    assert "Authorization" not in to_storage.headers | back_to_hub.headers

    user.run(DOWNLOAD, HF_TOKEN="hf_another")
    assert hub.requests[-1].headers["Authorization"] == "Bearer hf_another"
    user.run(DOWNLOAD, HF_HUB_DISABLE_IMPLICIT_TOKEN="1")
    assert "Authorization" not in hub.requests[-1].headers
    user.fail(DOWNLOAD, "HF_TOKEN holds more than a token", HF_TOKEN=f"{TOKEN}\r\nX-Other: header")
    assert TOKEN not in user.log


def test_gated_private_and_mistyped_models_each_get_their_remedy(user, hub):
    user.fail("eval --model rnu/model --data text.txt", "'rnu/model' is not a folder", "no such model", "HF_TOKEN")
    user.fail("download rnu/model", "private", "the token in HF_TOKEN may read it", HF_TOKEN=TOKEN)
    assert not user.cache.exists()
    hub.spoil(LISTING, lambda _: Reply(401))
    user.fail(DOWNLOAD, "rejects the token in HF_TOKEN", HF_TOKEN=TOKEN)
    hub.spoil("config.json", lambda _: error(401, "GatedRepo"), method="HEAD")
    user.fail(DOWNLOAD, "gated", f"{hub.url}/{NAME}", "set HF_TOKEN")
    hub.spoil("config.json", lambda _: error(403, "GatedRepo"), method="HEAD")
    user.fail(DOWNLOAD, "gated", "the token in HF_TOKEN", HF_TOKEN=TOKEN)


def test_names_that_cannot_be_on_the_hub_are_not_sent_there(user, hub):
    (user.folder / "run").mkdir()
    (user.folder / "run/fsdp-run.json").touch()
    for name in ["run/model", "gpt-nan", "./a/b", "a/b/c"]:
        user.fail(f"plan --model {name}", "neither a folder nor a preset")
    user.fail("download gpt2", "fsdp download openai-community/gpt2")
    user.fail("download ../a", "OWNER/NAME")
    assert not hub.requests


def test_models_in_other_forms_are_refused(user, hub, hub_files):
    hub.publish(NAME, {"config.json": hub_files["config.json"], "pytorch_model.bin": b"pickled"})
    user.fail(DOWNLOAD, "has no model.safetensors", "save_pretrained")
    hub.publish(NAME, {"model.gguf": b"GGUF"})
    user.fail(DOWNLOAD, "has no config.json")


def test_nothing_that_a_server_says_leaves_the_cache(user, hub, hub_files):
    outside = "../../../../../escaped"
    hostile = [f"LICENSE/{outside}", f"additional_chat_templates/../{outside}.jinja", str(user.folder / "LICENSE")]
    hub.publish(NAME, hub_files | dict.fromkeys([*hostile, "LICENSE\033[2J", "NOTICE\0"], b"hostile"))
    hub.spoil(
        LISTING, lambda reply: replace(reply, body=json.dumps(json.loads(reply.body) | {"sha": outside}).encode())
    )
    user.fail(DOWNLOAD, "does not answer as the Hub does")
    hub.spoil("config.json", with_headers(ETag=f'"{outside}"'), method="HEAD")
    user.fail(DOWNLOAD, "no checksum")
    hub.spoil("config.json", lambda _: Reply(302, b"", {"Location": f"file://{user.folder}/text.txt".replace(" ", "")}))
    user.fail(DOWNLOAD, "not HTTPS")
    user.download()
    assert user.cached() == hub_files
    for part in [f"{outside}.safetensors", "..", "config.json"]:
        index = json.dumps({"weight_map": {"a": part}}).encode()
        hub.publish(NAME, {"config.json": hub_files["config.json"], f"{WEIGHTS}.index.json": index, part + "x": b""})
        user.fail(DOWNLOAD, "index.json")
    assert {path.name for path in user.folder.iterdir()} == {"hf", "text.txt"}
    assert not list(user.folder.parent.rglob("escaped*"))


def test_sizes_and_redirects_have_limits(user, hub):
    hub.spoil("config.json", with_headers(X_Linked_Size=17 << 20), method="HEAD")
    user.fail(DOWNLOAD, "config.json", "past the limit of 16")
    hub.spoil(WEIGHTS, lambda reply: replace(reply, body=reply.body + b"more"))
    user.fail(DOWNLOAD, "longer than")
    hub.spoil(LISTING, lambda _: Reply(307, b"", {"Location": f"/api/models/{NAME}{LISTING}"}), times=ALWAYS)
    user.fail(DOWNLOAD, "redirects more than 10 times")


def test_a_cache_that_is_full_or_cannot_be_written_is_named(user, hub, hub_files):
    user.fail(DOWNLOAD, "cannot make the folder", "text.txt", "HF_HUB_CACHE", HF_HUB_CACHE="text.txt/hub")
    user.fail(DOWNLOAD, "cannot write", "Free some space", "HF_HUB_CACHE", launcher="prlimit --fsize=20000")
    assert user.incomplete_bytes() == 20000
    user.download()
    assert user.cached() == hub_files

    parts = {f"{i}.safetensors": b"" for i in range(200)}
    index = json.dumps({"weight_map": {part: part for part in parts}}).encode()
    hub.publish(NAME, {"config.json": hub_files["config.json"], f"{WEIGHTS}.index.json": index, **parts})
    hub.spoil(".safetensors", with_headers(X_Linked_Size=1 << 40), times=ALWAYS, method="HEAD", status=[302])
    user.fail(DOWNLOAD, "it needs 200", "is free", "HF_HUB_CACHE")


def test_an_endpoint_that_is_wrong_or_down_is_named_without_its_password(user, hub):
    user.fail(DOWNLOAD, "HF_ENDPOINT is not a URL", HF_ENDPOINT=hub.url.removeprefix("http://"))
    hub.spoil(LISTING, lambda _: Reply(200, b"<html>Log in to this network</html>"))
    user.fail(DOWNLOAD, "does not answer as the Hub does")
    hub.close()
    user.fail(DOWNLOAD, hub.url, "Check the network", HF_ENDPOINT=hub.url.replace("//", "//me:secret@") + "/")
    assert "secret" not in user.log


def test_requests_go_through_the_proxy(user, hub, hub_files):
    proxy = hub.serve("proxy")
    user.download(http_proxy=proxy)
    assert (user.cached(), {request.server for request in hub.requests}) == (hub_files, {"proxy"})


def test_https_needs_a_known_authority_and_is_never_left(tmp_path, hub_files):
    pem = tmp_path / "mock.pem"
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=mock -addext subjectAltName=IP:127.0.0.1"
    pem.write_bytes(subprocess.run([*make.split(), "-keyout", "-"], check=True, capture_output=True).stdout)
    hub = MockHub(pem)
    hub.publish(NAME, hub_files)
    user = User(tmp_path, hub)
    user.fail(DOWNLOAD, "certificate", "REQUESTS_CA_BUNDLE")
    assert not hub.requests
    for variable in ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"]:
        user.fail(DOWNLOAD, "redirects to an address that is not HTTPS", **{variable: str(pem)})
    hub.storage_url = hub.serve("storage", pem)
    user.download(SSL_CERT_FILE=str(pem))
    assert user.cached() == hub_files
    hub.close()
