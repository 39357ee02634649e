"""Runs the commands of the README and the guides, in the order in which each page gives them."""

import json
import os
import random
import re
import subprocess
from pathlib import Path

import pytest
import tokenizers
import transformers

from command import EXECUTABLE, MPI_ENVIRONMENT

ROOT = Path(__file__).parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = ["each", "rank", "holds", "one", "shard", "of", "the", "model", "and", "gathers", "it"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_data(folder):
    chance = random.Random(0)

    def say(count):
        return " ".join(chance.choices(WORDS, k=count))

    chats = [{"messages": [{"role": role, "content": say(3)} for role in ("user", "assistant")]} for _ in range(20)]
    pairs = [{"question": say(3), "chosen": say(2), "rejected": say(3)} for _ in range(6)]
    for name, records in {"chats.jsonl": chats, "pairs.jsonl": pairs}.items():
        (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))
    (folder / "input.txt").write_text(say(2000))


def write_stand_in(folder):
    """A folder of that name comes before the Hub's model."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|im_end|>")
    wrapped.chat_template = CHATML
    wrapped.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=258, eos_token_id=257, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def run_page(page, folder, **variables):
    blocks = re.findall(r"^```sh\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    assert blocks
    write_data(folder)
    path = f"{EXECUTABLE.parent}:{os.environ['PATH']}"
    environment = os.environ | MPI_ENVIRONMENT | {"PATH": path, "OMPI_MCA_rmaps_base_oversubscribe": "1"} | variables
    for block in blocks:
        command = ["timeout", "--kill-after=10", "600", "bash", "-ec", block]
        result = subprocess.run(
            command, cwd=folder, env=environment, input="Hello\n", capture_output=True, errors="replace", check=False
        )
        assert result.returncode == 0, f"{block}\n{result.stderr}"


@pytest.mark.parametrize("page", ["README.md", "docs/fine-tuning.md", "docs/pretraining.md", "docs/hosts.md"])
def test_commands_work_on_a_small_model(page, tmp_path):
    write_stand_in(tmp_path / MODEL)
    run_page(page, tmp_path, HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="")


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/fine-tuning.md"])
def test_commands_work_on_the_model_that_they_name(page, tmp_path):
    run_page(page, tmp_path)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
        for name, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", prose):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert not broken
