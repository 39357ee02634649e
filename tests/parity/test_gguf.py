"""What GGUF files hold, and what is refused. test_llama_cpp.py has llama.cpp run them."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import command
import reference
from gguf_files import CHATML, YARN, Gguf, export, save_case
from piece_tokenizers import add_token, byte_level, family_tokenizer, metaspace, pieces, split
from reference import SGD

UP = "model.layers.1.mlp.up_proj.weight"


def exported(source, **options):
    out = source.parent / f"{source.name}-{'-'.join(options.values())}.gguf"
    export(source, out, **options)
    return Gguf(out)


def change_weight(folder, name, value):
    weights = load_file(folder / "model.safetensors")
    weights[name][3, 5] = value
    save_file(weights, folder / "model.safetensors")


def test_llamas_queries_pair_neighbours_and_its_vocabulary_is_padded(tmp_path):
    weights = save_case(tmp_path / "model", "llama").state_dict()
    file = exported(tmp_path / "model")
    assert len(file.tensors) == len(weights)
    assert file.tensors["blk.1.ffn_up.weight"].equal(weights[UP])
    for kind in ["weight", "bias"]:
        queries = weights[f"model.layers.0.self_attn.q_proj.{kind}"]
        paired = queries.reshape(4, 2, 12, -1).transpose(1, 2).reshape(queries.shape)
        assert file.tensors[f"blk.0.attn_q.{kind}"].equal(paired)
    tokens, types = file.metadata["tokenizer.ggml.tokens"], file.metadata["tokenizer.ggml.token_type"]
    assert len(set(tokens)) == len(types) == len(weights["lm_head.weight"])
    assert (tokens[1:4], types[1:4], types[-6:]) == (["<s>", "</s>", "<0x00>"], [3, 3, 6], [1] + 5 * [5])
    expected = {"general.architecture": "llama", "llama.attention.key_length": 24, "tokenizer.ggml.model": "llama"}
    expected |= {"tokenizer.ggml.add_space_prefix": True, "tokenizer.ggml.add_bos_token": True}
    assert file.metadata.items() >= expected.items()


def test_experts_are_stacked_with_their_gates_apart(tmp_path):
    weights = save_case(tmp_path / "model", "qwen3_moe").state_dict()
    file = exported(tmp_path / "model", dtype="bf16", rounding="nearest")
    both = torch.cat([file.tensors[f"blk.1.ffn_{part}_exps.weight"] for part in ["gate", "up"]], dim=1)
    assert both.equal(weights["model.layers.1.mlp.experts.gate_up_proj"].bfloat16().float())
    assert file.tensors["blk.1.ffn_gate_inp.weight"].equal(weights["model.layers.1.mlp.gate.weight"])


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_halves_have_the_values_of_an_exported_folder(tmp_path, dtype):
    weights = save_case(tmp_path / "model", "gpt2").state_dict()
    name = "transformer.h.1.mlp.c_fc.weight"
    folder = load_file(command.export(tmp_path / "model", tmp_path / "folder", dtype=dtype) / "model.safetensors")
    file = exported(tmp_path / "model", dtype=dtype)
    assert not folder[name].equal(weights[name].to(folder[name].dtype))
    assert file.tensors["blk.1.ffn_up.weight"].equal(folder[name].float().T)
    assert (file.types["blk.1.ffn_up.weight"], file.types["blk.1.ffn_up.bias"]) == (dtype, "fp32")


def test_q8_0_rounds_blocks_to_the_nearest_and_leaves_odd_rows_in_fp16(tmp_path):
    blocks = save_case(tmp_path / "model", "qwen2", intermediate_size=50).state_dict()[UP].reshape(-1, 32)
    file = exported(tmp_path / "model", dtype="q8_0")
    scales = blocks.abs().amax(1, keepdim=True) / 127
    expected = (blocks * (1 / scales)).round() * scales.half().float()
    assert file.tensors["blk.1.ffn_up.weight"].reshape(-1, 32).equal(expected)
    assert (file.types["blk.1.ffn_down.weight"], file.metadata["general.file_type"]) == ("fp16", 7)


def test_the_template_the_stop_tokens_and_the_sampling_defaults_go_along(tmp_path):
    save_case(tmp_path / "model", "qwen3", settings={"chat_template": CHATML, "eos_token": "<|endoftext|>"})
    (tmp_path / "model/generation_config.json").write_text('{"do_sample": true, "temperature": 0.5, "top_k": 20}')
    metadata = exported(tmp_path / "model").metadata
    stops = [metadata["tokenizer.ggml.tokens"][metadata[f"tokenizer.ggml.{role}_token_id"]] for role in ["eos", "eot"]]
    assert stops == ["<|endoftext|>", "<|im_end|>"]
    assert (metadata["tokenizer.chat_template"], metadata["tokenizer.ggml.pre"]) == (CHATML, "qwen2")
    assert (metadata["general.sampling.temp"], metadata["general.sampling.top_k"]) == (0.5, 20)


def test_a_model_that_does_not_sample_has_a_temperature_of_zero(tmp_path):
    save_case(tmp_path / "model", "qwen3")
    (tmp_path / "model/generation_config.json").write_text('{"do_sample": false, "temperature": 0.5}')
    assert exported(tmp_path / "model").metadata["general.sampling.temp"] == 0


def test_a_run_its_checkpoint_and_its_model_give_the_same_file(tmp_path, model, text):
    run = command.train(model, text, tmp_path / "run", SGD.but(steps=2, warmup=0), ranks=2, save_every=2)
    sources = [run.folder, run.folder / "checkpoints/step-2", run.model]
    for i, source in enumerate(sources):
        export(source, tmp_path / f"{i}.gguf")
    assert len({(tmp_path / f"{i}.gguf").read_bytes() for i in range(3)}) == 1
    assert Gguf(tmp_path / "0.gguf").tensors["token_embd.weight"].equal(run.weights()["transformer.wte.weight"])


@pytest.mark.parametrize(("case", "multimodal"), [("qwen3_moe", None), ("gemma3", "gemma3")])
def test_a_checkpoint_with_experts_or_a_vision_tower_gives_its_models_file(tmp_path, text, case, multimodal):
    save_case(tmp_path / "model", case, multimodal=multimodal)
    run = command.train(tmp_path / "model", text, tmp_path / "run", SGD.but(steps=1, warmup=0), None, save_every=1)
    assert exported(run.folder, dtype="bf16").bytes == exported(run.model, dtype="bf16").bytes


def assert_refused(folder, message, **options):
    with pytest.raises(AssertionError, match=f"error: .*{message}"):
        export(folder, folder.parent / "out.gguf", **options)
    assert not list(folder.parent.glob("out.gguf*"))


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("gpt2", {"activation_function": "relu"}, "activation_function"),
        ("mistral", {"sliding_window": 7}, "sliding_window of 7.*max_position_embeddings to 7"),
        ("qwen2", {"head_dim": 8}, "head_dim"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3", {"rope_parameters": YARN | {"beta_fast": 9.0}}, "beta_fast"),
        ("smollm3", {"no_rope_layer_interval": 2}, "no_rope_layers"),
        ("gemma3", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_5", {"linear_value_head_dim": 8}, "linear_value_head_dim"),
    ],
)
def test_a_setting_that_llama_cpp_would_ignore_is_refused_by_name(tmp_path, case, changes, message):
    save_case(tmp_path / "model", case, **changes)
    assert_refused(tmp_path / "model", message)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: family_tokenizer("gpt2") | {"pre_tokenizer": byte_level(split(r"\w+"))}, "split pattern"),
        (lambda: family_tokenizer("gpt2") | {"normalizer": {"type": "NFKC"}}, "normalizer"),
        (lambda: add_token(family_tokenizer("gpt2"), "king", single_word=True), "single_word"),
        (lambda: add_token(family_tokenizer("gpt2"), "<|im_end|>", rstrip=True), "stripping white space"),
        (lambda: pieces(None, metaspace("first"), byte_fallback=False), "byte_fallback"),
        (lambda: pieces(None, metaspace("first", splits=True)), "splits text"),
        (lambda: pieces(None, metaspace("first"), merges=[]), "no merge"),
    ],
)
def test_a_tokenizer_that_llama_cpp_cannot_follow_is_refused_by_name(tmp_path, make, message):
    save_case(tmp_path / "model", "llama", make(), settings={"chat_template": CHATML})
    assert_refused(tmp_path / "model", message)


def test_bad_weights_and_options_leave_no_file(tmp_path):
    folder = tmp_path / "model"
    save_case(folder, "qwen2")
    assert_refused(folder, "Leave out --rounding", dtype="q8_0", rounding="stochastic")
    assert_refused(folder, "--max-file-size", max_file_size="1MB")
    change_weight(folder, UP, 1e5)
    assert_refused(folder, f"{UP}.*too large for fp16", dtype="fp16")
    change_weight(folder, UP, float("nan"))
    assert_refused(folder, f"{UP}.*NaN", dtype="q8_0")
    with pytest.raises(AssertionError, match=r"q8_0.*\.gguf"):
        export(folder, tmp_path / "folder", dtype="q8_0")


def test_a_model_without_its_tokenizer_is_refused(tmp_path):
    reference.random_model(vocab_size=300).save_pretrained(tmp_path / "model")
    assert_refused(tmp_path / "model", r"no tokenizer\.json")


def test_a_preset_is_refused(tmp_path):
    with pytest.raises(AssertionError, match="gpt2 has no weights"):
        export("gpt2", tmp_path / "out.gguf")


def test_an_export_replaces_nothing(tmp_path, model):
    (tmp_path / "out.gguf").write_text("mine")
    with pytest.raises(AssertionError, match="replaces nothing"):
        export(model, tmp_path / "out.gguf")
    assert (tmp_path / "out.gguf").read_text() == "mine"
