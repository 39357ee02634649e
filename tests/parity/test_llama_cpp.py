"""llama.cpp gives the tokens and the probabilities of transformers, from an exported GGUF file."""

import json
import unicodedata

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from gguf_files import CASES, export, llama_server, save_case
from piece_tokenizers import add_token, family_tokenizer
from text_models import hard_text

pytestmark = pytest.mark.slow

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [{"role": "user", "content": "What is the capital of France?"}]


def texts_for(tokenizer, oracle):
    """Hard text, less what docs/gguf.md says that llama.cpp cuts otherwise."""
    texts = [hard_text(30, seed) + " " * (seed % 3) for seed in range(150)]
    texts = [unicodedata.normalize("NFC", each.replace("\u017f", "s")) for each in texts]
    for stop in {"<|endoftext|>", "<|im_end|>", "<|eot_id|>"} - oracle.added_tokens_encoder.keys():
        texts = [each.replace(stop, "|") for each in texts]
    if tokenizer in ["tekken", "phi4"]:
        texts = ["".join(c for c in each if c.isascii() or unicodedata.category(c)[0] not in "LM") for each in texts]
    if tokenizer == "phi4":
        texts = [each.replace("<|im_end|>", ".<|im_end|>.") for each in texts]
    if tokenizer == "mistral":
        texts = [each.lstrip(" ") for each in texts]
    if tokenizer == "phi3":
        texts += ["<s><|user|>\nHello<|end|>\n<|assistant|> Hi</s> a<|endoftext|> b"]
    if tokenizer == "smollm2":
        texts = [each.replace("\x04", "") for each in texts]
    return texts


def llama_cpp_tokens(post, text, add_special=True):
    return post("/tokenize", content=text, add_special=add_special, parse_special=True)["tokens"]


def assert_same_probabilities(post, model, tokens, harmless, tolerance):
    """A long prompt and then single tokens take both of llama.cpp's paths. `harmless` is any token of plain text."""
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
    for length in range(len(tokens) - 3, len(tokens) + 1):
        answer = post("/completion", prompt=tokens[:length], n_predict=1, n_probs=50, logit_bias=[[harmless, 1000]])
        found = answer["completion_probabilities"][0]["top_logprobs"]
        logs = torch.tensor([each["logprob"] for each in found])
        assert len(logs) == 50
        torch.testing.assert_close(logs, expected[length - 1, [each["id"] for each in found]], atol=tolerance, rtol=0)


def tolerance_of(case):
    return 5e-3 if case.startswith(("gemma3", "gpt2")) else 2e-4  # llama.cpp takes GELU from a table in fp16.


@pytest.mark.parametrize("case", CASES)
def test_each_family_has_the_tokens_and_the_probabilities_of_transformers(tmp_path, case):
    model = save_case(tmp_path / "model", case)
    export(tmp_path / "model", tmp_path / "model.gguf")
    oracle = PreTrainedTokenizerFast.from_pretrained(tmp_path / "model")
    with llama_server(tmp_path / "model.gguf") as post:
        for text in texts_for(CASES[case][1], oracle):
            assert llama_cpp_tokens(post, text) == oracle(text).input_ids, repr(text)
        tokens = oracle(hard_text(200)).input_ids[:90]
        assert_same_probabilities(post, model, tokens, oracle.convert_tokens_to_ids("e"), tolerance_of(case))


def test_longrope_takes_its_long_factors_in_a_long_context(tmp_path):
    model = save_case(tmp_path / "model", "phi3")
    assert "--ctx-size 512" in export(tmp_path / "model", tmp_path / "model.gguf")
    with llama_server(tmp_path / "model.gguf", context=1024) as post:
        assert_same_probabilities(post, model, list(range(400, 1000)), 10 + ord("a"), 1e-3)


@pytest.mark.parametrize(("model_type", "case"), [("gemma3", "gemma3"), ("mistral3", "tekken"), ("qwen3_5", "qwen3_5")])
def test_a_multimodal_checkpoint_gives_its_text_model(tmp_path, model_type, case):
    model = save_case(tmp_path / "model", case, multimodal=model_type)
    export(tmp_path / "model", tmp_path / "model.gguf")
    harmless = PreTrainedTokenizerFast.from_pretrained(tmp_path / "model").convert_tokens_to_ids("e")
    with llama_server(tmp_path / "model.gguf") as post:
        assert_same_probabilities(post, model, list(range(400, 440)), harmless, tolerance_of(case))


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp16", 0.03), ("bf16", 0.25), ("q8_0", 0.5)])
def test_each_dtype_is_near(tmp_path, dtype, tolerance):
    model = save_case(tmp_path / "model", "qwen3")
    export(tmp_path / "model", tmp_path / "model.gguf", dtype=dtype)
    with llama_server(tmp_path / "model.gguf") as post:
        assert_same_probabilities(post, model, list(range(400, 440)), ord("e") - ord("!"), tolerance)


def test_a_chat_has_the_templates_tokens_and_stops_at_a_token_that_llama_cpp_does_not_know(tmp_path):
    template = "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }}[/INST]"
    template += "{% else %} {{ m.content }}[DONE]{% endif %}{% endfor %}"
    file = add_token(family_tokenizer("mistral"), "[DONE]")
    save_case(tmp_path / "model", "mistral", file, settings={"chat_template": template, "bos_token": "<s>"})
    export(tmp_path / "model", tmp_path / "model.gguf")
    oracle = AutoTokenizer.from_pretrained(tmp_path / "model")
    chat = [*CHAT, {"role": "assistant", "content": "Paris"}, *CHAT]
    with llama_server(tmp_path / "model.gguf") as post:
        prompt = post("/apply-template", messages=chat)["prompt"]
        assert llama_cpp_tokens(post, prompt) == oracle.apply_chat_template(chat, return_dict=True)["input_ids"]
        for stop in oracle.convert_tokens_to_ids(["[DONE]", "</s>"]):
            assert post("/completion", prompt=prompt, n_predict=4, logit_bias=[[stop, 1000]])["stop_type"] == "eos"


def test_smollm2_answers_as_in_transformers(tmp_path):
    oracle = PreTrainedTokenizerFast.from_pretrained(SMOLLM2)
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    prompt = oracle.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=True)["input_ids"]
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False)[0, len(prompt) :].tolist()
    assert expected[-1] == oracle.eos_token_id
    for dtype in ["fp32", "q8_0"]:
        export(SMOLLM2, tmp_path / f"{dtype}.gguf", dtype=dtype)
        with llama_server(tmp_path / f"{dtype}.gguf") as post:
            choice = post("/v1/chat/completions", messages=CHAT, temperature=0, max_tokens=40)["choices"][0]
            assert choice["finish_reason"] == "stop", json.dumps(choice)
            assert "Paris" in choice["message"]["content"]
            if dtype == "fp32":
                assert choice["message"]["content"] == oracle.decode(expected[:-1])
                assert_same_probabilities(post, model, prompt + expected[:-1], expected[0], 1e-3)
                for text in texts_for("smollm2", oracle):
                    assert llama_cpp_tokens(post, text) == oracle(text).input_ids, repr(text)
