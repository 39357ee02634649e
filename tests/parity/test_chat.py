"""fsdp chat and generate --chat against transformers' own template and generation."""

import json

import pytest
import torch
from transformers import AutoTokenizer

import command
import reference
from text_models import save_model, write_records

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}{{ mood }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def converse(folder, messages, tokens, system=None, **variables):
    """Returns the answers, a line each. None among the messages starts again."""
    model, tokenizer = reference.load(folder, torch.float32), AutoTokenizer.from_pretrained(folder)
    opening = [{"role": "system", "content": system}] if system else []
    chat, answers = list(opening), []
    for message in messages:
        if message is None:
            chat = list(opening)
            continue
        chat.append({"role": "user", "content": message})
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", **variables)
        made = model.generate(**prompt, max_new_tokens=tokens)[0, prompt["input_ids"].shape[1] :].tolist()
        answers.append(tokenizer.decode([token for token in made if token != tokenizer.eos_token_id]))
        chat.append({"role": "assistant", "content": answers[-1].replace("\ufffd", "")})
    return "".join(answer + "\n" for answer in answers)


@pytest.fixture(scope="module")
def chatter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chatter")
    tokenizer = save_model(folder, "qwen2", TEMPLATE, n_positions=160, tie_word_embeddings=False)
    generation = {"eos_token_id": tokenizer.eos_token_id, "repetition_penalty": 1.3}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


def test_a_conversation_on_two_ranks_has_the_answers_of_transformers(chatter):
    typed = "We are\r\n\nthe naïve\\\nking\n/clear\nspeak\n/exit\nunread\n".encode()
    printed = command.fsdp("chat", 2, model=chatter, tokens=6, system="hear it", stdin=typed)
    expected = converse(chatter, ["We are", "the naïve\nking", None, "speak"], 6, system="hear it")
    assert printed.decode(errors="replace") == expected


def test_one_answer_gets_the_arguments_of_its_template(chatter):
    printed = command.fsdp(
        "generate", None, model=chatter, chat=True, prompt="We are", tokens=9, chat_template_kwargs='{"mood": "!"}'
    )
    assert printed.decode(errors="replace") == converse(chatter, ["We are"], 9, mood="!")


def test_an_end_of_turn_that_the_model_spells_out_is_no_part_of_its_answer(tmp_path):
    turns = [("user", "cow"), ("assistant", "moo <|"), ("user", "cat"), ("assistant", "mew")]
    data = write_records(tmp_path / "chats.jsonl", [{"messages": [{"role": r, "content": c} for r, c in turns]}])
    reference.random_model(n_positions=170, n_embd=48).save_pretrained(tmp_path / "base")
    recipe = reference.ADAMW.but(steps=120, lr=5e-3, seq_len=170, global_batch=1, micro_batch=1, weight_decay=0)
    run = command.train(tmp_path / "base", data, tmp_path / "run", recipe, None)
    assert command.fsdp("chat", None, model=run.model, stdin=b"cow\ncat\n") == b"moo <|\nmew\n"


def test_an_argument_that_the_template_never_reads_is_refused(chatter):
    with pytest.raises(AssertionError, match="never reads 'moody'"):
        command.fsdp("chat", None, model=chatter, chat_template_kwargs='{"moody": "!"}')


def test_a_full_context_forgets_the_oldest_turns(chatter):
    result = command.launch_fsdp("chat", None, model=chatter, tokens=3, stdin=b"We are the king's men\n" * 12)
    assert b"oldest messages are forgotten" in result.stderr
    assert result.stderr.count(b"cut off after 3 tokens") == 12


@pytest.mark.slow
def test_smollm2_converses_as_in_transformers():
    name, messages = "HuggingFaceTB/SmolLM2-135M-Instruct", ["What is the capital of France?", "And of Italy?"]
    expected = converse(name, messages, 60)
    assert "Paris" in expected
    assert command.fsdp("chat", None, model=name, tokens=60, stdin="\n".join(messages).encode()).decode() == expected
