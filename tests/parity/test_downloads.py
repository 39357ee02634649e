"""What is downloaded and when, into a cache that huggingface_hub shares. test_download_faults.py has the faults."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace

import huggingface_hub
import pytest
import transformers

from command import EXECUTABLE
from hub_user import MPIRUN, TRAIN, wait_until
from mock_hub import NAME, WEIGHTS, etag

LIBRARY = EXECUTABLE.with_name("load_by_name")
EVAL = f"eval --model {NAME} --data text.txt --device cpu --threads 1"
TOKENIZER = {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json", "merges.txt"}


def fetch_with_python(user, hub, names):
    for name in names:
        huggingface_hub.hf_hub_download(NAME, name, cache_dir=user.cache, endpoint=hub.url, token=False)
    hub.requests.clear()


def hold_weights(hub):
    """The next transfer of the weights stops after 5000 bytes, until the result is set."""
    gate = threading.Event()
    hub.spoil(WEIGHTS, lambda reply: replace(reply, sent=5000, gate=gate))
    return gate


def test_the_cache_is_laid_out_as_by_huggingface_hub_and_transformers_loads_it(user, hub, hub_files, tmp_path):
    snapshot = user.download()
    assert user.cached() == hub_files
    assert hub.fetched()[0] == "config.json"
    assert sorted(hub.fetched()) == sorted(hub_files)
    # The real server of large files has etags of its own, so only the Hub's may count.
    assert [request.method for request in hub.requests if request.server == "storage"] == ["GET"]

    theirs = tmp_path / "theirs"
    for name in hub_files:
        huggingface_hub.hf_hub_download(NAME, name, cache_dir=theirs, endpoint=hub.url, token=False)

    def layout(cache):
        paths = [path for path in cache.glob("models--*/[!.]*/**/*") if not path.is_dir()]
        return {path.relative_to(cache): path.readlink() if path.is_symlink() else path.read_bytes() for path in paths}

    assert layout(user.cache) == layout(theirs)
    scan = huggingface_hub.scan_cache_dir(user.cache)
    assert not scan.warnings
    assert [revision.snapshot_path for repo in scan.repos for revision in repo.revisions] == [snapshot]
    offline = {"cache_dir": user.cache, "local_files_only": True}
    assert transformers.AutoModelForCausalLM.from_pretrained(NAME, **offline).config.n_embd == 32
    assert transformers.AutoTokenizer.from_pretrained(NAME, **offline).chat_template


@pytest.mark.parametrize("filled_by", ["fsdp", "single files", "a snapshot"])
def test_a_whole_model_is_used_without_a_request(user, hub, hub_files, filled_by):
    if filled_by == "fsdp":
        user.run(EVAL)
    elif filled_by == "single files":
        fetch_with_python(user, hub, TOKENIZER - {"merges.txt"} | {"config.json", WEIGHTS})
    else:
        del (files := dict(hub_files))["chat_template.jinja"]
        hub.publish(NAME, files)
        patterns = ["*.json", "*.safetensors"]
        huggingface_hub.snapshot_download(
            NAME, cache_dir=user.cache, endpoint=hub.url, token=False, allow_patterns=patterns
        )
    hub.requests.clear()
    assert ("the cache has no licence" in user.run(TRAIN)) == (filled_by != "fsdp")
    assert not hub.requests


def test_the_hub_is_asked_only_once_about_files_that_a_model_does_not_have(user, hub, hub_files):
    hub.publish(NAME, {name: hub_files[name] for name in ["config.json", WEIGHTS]})
    fetch_with_python(user, hub, ["config.json", WEIGHTS])
    user.run(EVAL)
    user.run(EVAL)
    assert len(hub.requests) == 1


def test_a_partial_snapshot_is_completed_at_its_own_commit_and_only_download_moves_on(user, hub, hub_files):
    old = hub.main[NAME]
    fetch_with_python(user, hub, ["config.json", WEIGHTS, "tokenizer.json", "tokenizer_config.json"])
    newer_files = hub_files | {"chat_template.jinja": b"{{ messages }}"}
    new = hub.publish(NAME, newer_files)
    user.run(EVAL)
    assert (user.commit(), user.cached()) == (old, hub_files)
    hub.requests.clear()
    assert user.download().name == new
    assert (user.commit(), user.cached()) == (new, newer_files)
    assert hub.fetched() == ["chat_template.jinja"]


def test_a_resumed_run_keeps_its_base_when_the_name_has_moved_on_or_the_cache_is_gone(user, hub, hub_files):
    old = hub.main[NAME]
    fetch_with_python(user, hub, TOKENIZER - {"merges.txt"} | {"config.json", WEIGHTS})
    user.run(f"{TRAIN} --stop-after 1")
    hub.publish(NAME, hub_files | {WEIGHTS: hub_files[WEIGHTS][:-4] + b"\0\0\0\x3f"})
    user.download()
    hub.requests.clear()
    assert "resumed from step 1" in user.run(f"{TRAIN} --resume")
    assert not hub.requests
    shutil.rmtree(user.cache)  # A new machine also gets merges.txt, which the run began without.
    assert "resumed from step 2" in user.run("train --out run --resume --steps 3")
    assert json.loads((user.folder / "run/model/training_settings.json").read_text())["base_commit"] == old


def test_each_command_fetches_only_what_it_needs(user, hub):
    plan = f"plan --model {NAME} --device cpu --json"
    user.run(plan)
    early_plan = json.loads(user.output)
    assert hub.fetched() == ["config.json"]
    user.run(f"tokenize --model {NAME} --data text.txt")
    user.run(f"{plan} --data text.txt")
    assert set(hub.fetched()) == TOKENIZER | {"config.json"}
    user.run(f"generate --model {NAME} --prompt a --tokens 1 --device cpu")
    assert hub.fetched().count(WEIGHTS) == 1
    user.run(plan)
    assert json.loads(user.output)["device"] == early_plan["device"]


def test_a_plan_without_the_weights_is_that_of_a_pretrained_model(user, hub):
    def plan(model):
        user.run(f"plan --device cpu --json --global-batch 2 --model {model}")
        return json.loads(user.output)["device"]

    # With random weights, this ResNet would take images of 32 by 32.
    hub.publish(NAME, {"config.json": b'{"architecture": "resnet8"}', WEIGHTS: b"never read"})
    assert plan(NAME) == plan("resnet8 --image-size 224") != plan("resnet8")
    assert hub.fetched() == ["config.json"]


def test_the_library_downloads_silently_and_takes_any_architecture_as_a_source(user, hub, hub_files):
    assert user.run(f"tokenizer {NAME}", program=LIBRARY) == ""
    assert (user.output, WEIGHTS in hub.fetched()) == ("256\n", False)
    assert user.run(f"model {NAME} saved", program=LIBRARY) == ""
    assert sorted(hub.fetched()) == sorted(hub_files)
    assert (user.folder / "saved/LICENSE AGREEMENT.txt").read_bytes() == hub_files["LICENSE AGREEMENT.txt"]
    assert huggingface_hub.ModelCard.load(user.folder / "saved/README.md").data.base_model == NAME

    hub.publish("only/tokenizer", {"tokenizer.json": hub_files["tokenizer.json"]})
    user.run("tokenizer only/tokenizer", program=LIBRARY)
    hub.publish("my/own", hub_files | {"config.json": b'{"model_type": "own"}'})
    user.fail("model my/own out", "own", program=LIBRARY)
    user.run("source my/own", program=LIBRARY)
    assert user.output == "1\n"


@pytest.mark.parametrize("command", [f"download {NAME}", TRAIN, EVAL])
def test_an_unsupported_model_is_refused_before_any_other_file_comes(user, hub, hub_files, command):
    hub.publish(NAME, hub_files | {"config.json": b'{"model_type": "unheard_of"}'})
    user.fail(command, "unheard_of")
    assert hub.fetched() == ["config.json"]


def test_split_weights_are_those_of_the_index_and_a_damaged_cache_is_repaired(user, hub, hub_files):
    parts = {f"model-0000{i}-of-00002.safetensors": bytes([i]) * 99 for i in (1, 2)}
    index = json.dumps({"weight_map": dict(zip("ab", parts, strict=True))}).encode()
    files = {"config.json": hub_files["config.json"], f"{WEIGHTS}.index.json": index, **parts}
    files |= {"additional_chat_templates/tools.jinja": b"", "preprocessor_config.json": b"{}", "NOTICE": b"notice"}
    hub.publish(NAME, files | {"consolidated.safetensors": b"unwanted"})
    first, second = (user.download() / name for name in parts)
    assert user.cached() == files
    first.resolve().unlink()
    second.write_bytes(b"cut")
    user.download()
    assert user.cached() == files


def test_offline_nothing_is_asked_and_what_is_there_is_used(user, hub):
    user.fail(EVAL, "not a folder", "HF_HUB_OFFLINE", f"fsdp download {NAME}", HF_HUB_OFFLINE="1")
    fetch_with_python(user, hub, ["config.json", "tokenizer.json"])
    user.fail(EVAL, f"{WEIGHTS} is missing", f"fsdp download {NAME}", HF_HUB_OFFLINE="TRUE")
    fetch_with_python(user, hub, [WEIGHTS])
    user.run(EVAL, HF_HUB_OFFLINE="1")
    assert not hub.requests
    hub.close()
    assert "is used as the cache has it" in user.run(EVAL)


def test_processes_that_share_a_cache_download_each_file_once(user, hub, hub_files):
    gate = hold_weights(hub)
    processes = [user.start(f"download {NAME}"), user.start(EVAL), user.start(EVAL)]
    wait_until(lambda: user.incomplete_bytes() > 0)
    user.run(f"tokenize --model {NAME} --data text.txt")  # It has all that it needs, and does not wait.
    gate.set()
    logs = [user.finish(process) for process in processes]
    assert sum("waiting for another process" in log for log in logs) == 2
    assert sorted(hub.fetched()) == sorted(hub_files)


def test_a_blob_that_huggingface_hub_is_downloading_is_waited_for(user, hub, hub_files):
    name = etag(WEIGHTS, hub_files[WEIGHTS])
    locks = user.cache / ".locks" / user.repository.name
    locks.mkdir(parents=True)
    with huggingface_hub.utils.WeakFileLock(locks / f"{name}.lock"):
        process = user.start(f"download {NAME}")
        assert any("waiting for another process" in line for line in process.stderr)
        (user.repository / "blobs" / name).write_bytes(hub_files[WEIGHTS])
    user.finish(process)
    assert (user.cached(), WEIGHTS in hub.fetched()) == (hub_files, False)


def test_ranks_outwait_their_timeout_and_take_one_commit_into_their_own_caches(user, hub, hub_files):
    old = hub.main[NAME]
    gate = hold_weights(hub)
    by_rank = """sh -c '[ $OMPI_COMM_WORLD_RANK != 2 ] || export HF_HOME=elsewhere; exec "$0" "$@"'"""
    job = user.start(f"{TRAIN} --timeout 4", launcher=f"{MPIRUN} -np 3 {by_rank}")
    wait_until(lambda: user.incomplete_bytes() > 0)
    hub.publish(NAME, hub_files | {"README.md": b"newer"})
    time.sleep(4.5)
    gate.set()
    assert "finished" in user.finish(job)
    assert hub.fetched().count(WEIGHTS) == 2
    assert [path.name for path in user.folder.glob("*/hub/models--*/snapshots/*")] == [old, old]


def test_ranks_fail_with_one_message(user):
    user.fail("download some-one/else", "no such model", launcher=f"{MPIRUN} -np 3")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_download_that_is_ended_goes_on_where_it_stopped(user, hub, hub_files, ending):
    hold_weights(hub)
    process = user.start(f"download {NAME}")
    wait_until(lambda: user.incomplete_bytes() == 5000)
    os.killpg(process.pid, ending)  # The timeout leads a group of its own.
    process.communicate()
    assert WEIGHTS not in user.cached()
    hub.requests.clear()
    user.run(EVAL)
    assert [request.headers["Range"] for request in hub.transfers()] == ["bytes=5000-"]
    assert (user.cached(), user.incomplete_bytes()) == (hub_files, 0)


def test_a_terminal_gets_a_bar_and_a_log_gets_lines(user, hub):
    def download_slowly(**options):
        shutil.rmtree(user.cache, ignore_errors=True)
        gate = hold_weights(hub)
        process = user.start(f"download {NAME}", TERM="xterm", **options)
        wait_until(lambda: user.incomplete_bytes() > 0)
        time.sleep(0.15)
        gate.set()
        return user.finish(process)

    log = download_slowly()
    assert "downloaded" in log
    assert "\033" not in log
    screen, terminal = pty.openpty()
    download_slowly(stderr=terminal)
    shown = os.read(screen, 1 << 16).decode()
    assert "% [#" in shown
    assert "downloaded" in shown.rpartition("\r\033[K")[2]
    os.close(screen)
    os.close(terminal)


@pytest.mark.slow
def test_smollm2_comes_from_the_hub_into_an_empty_cache_and_transformers_loads_it_offline(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    environment = os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")}
    subprocess.run([EXECUTABLE, "download", name], env=environment, check=True, timeout=900)
    program = f"""
from transformers import AutoModelForCausalLM, AutoTokenizer
model, tokenizer = AutoModelForCausalLM.from_pretrained("{name}"), AutoTokenizer.from_pretrained("{name}")
chat = [{{"role": "user", "content": "What is the capital of France?"}}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
assert "Paris" in tokenizer.decode(model.float().generate(**inputs, max_new_tokens=10, do_sample=False)[0])
"""
    subprocess.run([sys.executable, "-c", program], env=environment | {"HF_HUB_OFFLINE": "1"}, check=True, timeout=900)
