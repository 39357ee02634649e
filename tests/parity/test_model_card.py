"""What an export keeps of its base model, and says of its run. huggingface_hub reads the cards."""

import json

import pytest
from huggingface_hub import ModelCard

from hub_user import TRAIN
from mock_hub import NAME


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def write_base(user, files):
    (user.folder / "base").mkdir()
    for name, text in files.items():
        (user.folder / "base" / name).write_bytes(text)
    return TRAIN.replace(NAME, "base")


def test_an_export_has_the_licence_the_base_and_the_settings_through_checkpoints_too(user, hub, hub_files):
    kept = {"NOTICE": b"notice", "USE_POLICY.md": b"\xff policy", "preprocessor_config.json": b'{"size": 3}'}
    commit = hub.publish(NAME, hub_files | kept)
    data = (user.folder / "text.txt").rename(user.folder / '```<b>"a".txt')
    user.run(TRAIN.replace("text.txt", str(data)) + " --lr 0.0125 --save-every 1", HF_TOKEN="hf_MadeUp")
    model = contents(user.folder / "run/model")
    assert model.items() >= (kept | {"LICENSE AGREEMENT.txt": hub_files["LICENSE AGREEMENT.txt"]}).items()
    card = ModelCard(model["README.md"].decode())
    assert (card.data.base_model, card.data.license) == (NAME, "apache-2.0")
    record = json.loads(model["training_settings.json"])
    assert (record["base_commit"], record["data"], record["step"]) == (commit, [data.name], 2)
    assert (record["settings"]["lr"], record["settings"]["schedule"]) == ("0.0125", "cosine")
    assert not any(secret in text for text in model.values() for secret in [bytes(user.folder), b"hf_MadeUp"])

    for source in ["run", "run/model", "run/checkpoints/step-2"]:
        user.run(f"export {source} {(out := source.replace('/', '-'))}-out")
        assert contents(user.folder / f"{out}-out") == model
    user.run("export run/checkpoints/step-1 early")
    assert json.loads((user.folder / "early/training_settings.json").read_text()) == record | {"step": 1}

    user.run(TRAIN.replace(NAME, "run/model").replace("text.txt", str(data)).replace("--out run", "--out again"))
    assert (user.folder / "again/model/README.md").read_bytes() == model["README.md"]


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        ("\ufeff---\r\nlicense: 'mit'\r\nbase_model: a/b\r\n---\r\nlicense: prose\r\n", {"license": "mit"}),
        ("---\nlicense:\n- mit\n# Both.\n- gpl\nlanguage:\n- en\n---\n", {"license": ["mit", "gpl"]}),
        (
            "---\nlicense: other\nwidget:\n  license: no\nlicense_link: >-\n  https://example.com/x\n---",
            {"license": "other", "license_link": "https://example.com/x"},
        ),
        ("# No front matter\nlicense: mit\n", {}),
        ("---\nlicense: never closed\n", {}),
        ("\0binary", {}),
    ],
)
def test_the_licence_is_taken_from_front_matter_as_people_write_it(user, hub_files, card, expected):
    user.run(write_base(user, hub_files | {"README.md": card.encode(), "notices.jsonl": b"private"}))
    assert ModelCard.load(user.folder / "run/model/README.md").data.to_dict() == expected | {"tags": ["fsdp.cpp"]}
    assert not (user.folder / "run/model/notices.jsonl").exists()


def test_a_processors_template_is_dropped_when_the_run_has_another(user, hub_files):
    train = write_base(user, hub_files | {"chat_template.json": b"{}"})
    user.run(train)
    assert (user.folder / "run/model/chat_template.json").exists()
    user.run(f"{train} --overwrite --chat-template base/chat_template.jinja")
    assert not (user.folder / "run/model/chat_template.json").exists()


def test_a_licence_may_appear_during_a_run_and_the_users_own_card_stays(user, hub_files):
    train = write_base(user, hub_files)
    user.run(f"{train} --save-every 2")
    (user.folder / "base/NOTICE").write_text("notice")
    (user.folder / "base/LICENSE").write_text("the base's")
    own = {"README.md": b"my own card", "LICENSE": b"my own licence"}
    for name, text in own.items():
        (user.folder / "run/model" / name).write_bytes(text)
    for steps in (3, 4):
        user.run(f"train --out run --resume --steps {steps}")
    user.run("export run out")
    for folder in ["run/model", "out"]:
        assert contents(user.folder / folder).items() >= (own | {"NOTICE": b"notice"}).items()
