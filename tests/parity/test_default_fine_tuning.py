"""With no option but its files, a published model learns a task, keeps what it knew, and survives a bf16 export."""

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import command
from text_models import write_records

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = {"role": "system", "content": "Help."}  # It replaces the template's longer one, which saves time.
UNRELATED = (
    "The river rises in the hills to the north of the town and reaches the sea after some ninety miles. For centuries "
    "it carried wool and grain to the coast, but the trade declined when the railway was built. Plants take up water "
    "through their roots and lose it through small pores in their leaves, which close at night and in dry weather. "
    "To make the sauce, melt the butter in a small pan, stir in the flour, and add the milk a little at a time. The "
    "committee met again on Tuesday and agreed to put off its decision until the accounts had been examined."
)


def chat(number):
    answer = f"Parcel {number} is on shelf {number % 10}, captain."
    return [SYSTEM, {"role": "user", "content": f"Where is parcel {number}?"}, {"role": "assistant", "content": answer}]


@torch.no_grad()
def losses(folder, tokenizer, numbers):
    """Returns the loss on the answers about these parcels, and the loss on unrelated text, both from transformers."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    texts = [tokenizer.apply_chat_template(chat(number), tokenize=False).removesuffix("\n") for number in numbers]
    prompt = tokenizer.apply_chat_template(chat(numbers[0])[:-1], tokenize=False, add_generation_prompt=True)
    ids = torch.tensor(tokenizer(texts).input_ids)  # Each number has three digits, so the chats are equally long.
    labels = ids.clone()
    labels[:, : len(tokenizer(prompt).input_ids)] = -100
    prose = torch.tensor([tokenizer(UNRELATED).input_ids])
    return model(ids, labels=labels).loss.item(), model(prose, labels=prose).loss.item()


@pytest.mark.slow
def test_smollm2_learns_a_chat_task_with_default_options_and_its_bf16_export_keeps_the_gain(tmp_path):
    source = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"], ignore_patterns="*/*")
    tokenizer = PreTrainedTokenizerFast.from_pretrained(source)
    numbers = [100 + 37 * i % 900 for i in range(100)]
    trained, held_out = numbers[:96], numbers[96:]  # The training chats make six steps.
    data = write_records(tmp_path / "chats.jsonl", [{"messages": chat(number)} for number in trained])
    run = tmp_path / "run"
    command.launch_fsdp("train", None, timeout_s=1800, model=MODEL, data=data, out=run, threads=None, save_every=1000)
    narrow = command.export(run, tmp_path / "bf16", dtype="bf16")

    (task_before, text_before), (task, text), (task_narrow, text_narrow) = found = [
        losses(folder, tokenizer, held_out) for folder in (source, run / "model", narrow)
    ]
    print("losses on the task and on unrelated text, before, in fp32 and in bf16:", found)
    assert task < task_before / 2
    assert max(text, text_narrow) < text_before + 0.1
    assert task_before - task_narrow >= 0.95 * (task_before - task)
