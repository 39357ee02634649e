import random

import pytest
import tokenizers
import torch
import transformers

import reference
from mock_hub import NAME, MockHub

pytest.register_assert_rewrite("command", "compare")
torch.set_num_threads(1)
transformers.logging.disable_progress_bar()


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """47 samples of 17 bytes and part of another, so ten steps of seven wrap around in the middle of a batch."""
    words = ["each", "rank", "holds", "one", "shard", "of", "the", "naïve", "model,", "and", "gathers", "→", "it.\n"]
    prose = " ".join(random.Random(0).choices(words, k=400)).encode()
    path = tmp_path_factory.mktemp("data") / "input text.txt"
    path.write_bytes(prose[: 47 * 17 + 9].decode(errors="ignore").encode())
    return path


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    reference.random_model().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def hub_files(tmp_path_factory):
    """All that fsdp should download of a small chat model."""
    folder = tmp_path_factory.mktemp("published")
    config = transformers.GPT2Config(vocab_size=256, n_positions=16, n_embd=32, n_layer=1, n_head=2)
    config.bos_token_id = config.eos_token_id = 0
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    template = "{% for message in messages %}{{ message.content }}!{% endfor %}"
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template).save_pretrained(folder)
    return {path.name: path.read_bytes() for path in folder.iterdir()} | {
        "merges.txt": b"#version: 0.2\n",
        "LICENSE AGREEMENT.txt": b"Keep this notice.\r\n",
        "README.md": b"---\nlicense: apache-2.0\nbase_model: an/ancestor\n---\n# Tiny\n",
    }


@pytest.fixture
def hub(hub_files):
    unwanted = ["consolidated.safetensors", "pytorch_model.bin", "original/tokenizer.model", "onnx/config.json"]
    hub = MockHub()
    hub.publish(NAME, hub_files | dict.fromkeys(unwanted, b"unwanted"))
    yield hub
    hub.close()


@pytest.fixture
def user(tmp_path, hub):
    from hub_user import User  # It imports command, whose assertions must be registered first.

    return User(tmp_path, hub)
