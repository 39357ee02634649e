"""SentencePiece's style, normalizers, patterns and added tokens, against the tokenizers library and AutoTokenizer."""

import json
import random

import pytest
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoTokenizer, GPT2Config

import command
from piece_tokenizers import (
    MARK,
    add_token,
    byte_level,
    family_tokenizer,
    metaspace,
    pieces,
    replace,
    save_tokenizer,
    sequence,
    split,
)
from reference import IGNORED
from text_models import ODDITIES, PROSE, hard_text, tokenize, write_records

MARKERS = ["<s>", "</s>", "<unk>", "[INST]", "<|end|>", "<end_of_turn>", "<0x41>", MARK, "king", "_", "\ufb01", "aB/"]
BEHAVIORS = ["Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"]
PATTERNS = [
    r"\w+|\W\b",
    r"[\w'-]{2,3}+|\d{2}?\h",
    r"^\S|\S$|(?<=e)\s+?|.{,2}\z",
    r"\p{Han}+|\p{^L}\P{Hiragana}|[\u0900-\u097f\x{1F642}\v]",
    r"'(?i:[sdmt]|ll)|[^\s\p{L}]?+\p{Lu}++|e(?i)r|n",
    r" *",
]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FSDP_CACHE", str(tmp_path / "cache"))


def short_texts(count):
    """They have every kind of start and end, and whatever is special to a tokenizer beside everything else."""
    choose, parts = random.Random(0).choices, PROSE.split("|") + ODDITIES + 2 * MARKERS + 6 * [" "]
    return ["".join(choose(parts, k=1 + i % 9)).replace("\x7f", "\r") for i in range(count)]


def save(folder, file, **settings):
    size = save_tokenizer(folder, file, **settings)
    GPT2Config(vocab_size=size, bos_token_id=None, eos_token_id=0).save_pretrained(folder)


def assert_same_ids(folder, encode, stream_parts=0):
    """`encode` returns a text's ids. Each record also gets the end-of-text token, unless it ends with that."""
    ids = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    end = min(ids, key=ids.get)
    texts = [each for each in short_texts(600) if each.strip() and not each.rstrip().endswith(end)]
    texts = [each for each in texts if encode(each)[:2] != [1, 1]]  # A text's own <s> is not doubled.
    records = tokenize(folder, write_records(folder / "texts.jsonl", [{"text": each} for each in texts]), None)
    for text, record in zip(texts, records, strict=True):
        assert record["input_ids"][:-1] == encode(text), repr(text)
    if stream_parts:
        text = hard_text(stream_parts) + "".join(texts).replace("\r", "")
        (folder / "text.txt").write_text(text, encoding="utf-8")
        assert tokenize(folder, folder / "text.txt", None, threads=2) == [{"input_ids": encode(text)}]


def assert_as_the_library(folder, file, stream_parts=0):
    save(folder, file)
    oracle = Tokenizer.from_str(json.dumps(file))
    assert_same_ids(folder, lambda text: oracle.encode(text).ids, stream_parts)


@pytest.mark.parametrize("family", ["llama2", "mistral", "gemma3", "phi3", "phi4", "tekken", "qwen3_5", "smollm3"])
def test_each_family_has_the_ids_of_the_library(tmp_path, family):
    assert_as_the_library(tmp_path, family_tokenizer(family), stream_parts=100_000)  # That is cut into pieces.


@pytest.mark.parametrize("scheme", ["first", "always", "never"])
@pytest.mark.parametrize("splits", [False, True])
def test_metaspace(tmp_path, scheme, splits):
    digits = {"type": "Digits", "individual_digits": False}
    assert_as_the_library(tmp_path, pieces(None, sequence("pretokenizers", digits, metaspace(scheme, splits))))


@pytest.mark.parametrize("form", ["NFC", "NFD", "NFKC", "NFKD"])
def test_normalizers(tmp_path, form):
    steps = sequence("normalizers", {"type": form}, replace(r"\s{2,}", " ", "Regex"), replace("...", "."))
    assert_as_the_library(tmp_path, pieces(steps, metaspace("always")))


@pytest.mark.parametrize(
    "model",
    [
        {"byte_fallback": False},
        {"byte_fallback": False, "fuse_unk": False},
        {"byte_fallback": False, "unk_token": None},
        {"ignore_merges": True},
    ],
    ids=str,
)
def test_unknown_characters_and_whole_words(tmp_path, model):
    assert_as_the_library(tmp_path, pieces(None, metaspace("always", "ignore_merges" in model), **model))


@pytest.mark.parametrize("behavior", BEHAVIORS)
@pytest.mark.parametrize("invert", [False, True])
def test_split_behaviors(tmp_path, behavior, invert):
    steps = sequence("pretokenizers", split(r"[\se]|\b(?=t)", behavior, invert), metaspace("always"))
    assert_as_the_library(tmp_path, pieces(None, steps))


@pytest.mark.parametrize("pattern", PATTERNS)
def test_patterns_mean_what_they_do_to_oniguruma(tmp_path, pattern):
    steps = byte_level(split(pattern), add_prefix_space=True)  # The space shows where each word starts.
    assert_as_the_library(tmp_path, family_tokenizer("gpt2") | {"pre_tokenizer": steps})


@pytest.mark.parametrize("normalized", [False, True])
def test_added_tokens_that_look_at_their_neighbours(tmp_path, normalized):
    file = family_tokenizer("llama2")
    flags = {"king": "single_word", "<tool>": "lstrip", "<|end|>": "rstrip", "\n\n": "special", "</s>": "special"}
    for content, flag in flags.items():
        add_token(file, content, normalized=normalized, **{flag: True})
    assert_as_the_library(tmp_path, file)


@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_class": "LlamaTokenizer"},
        {"tokenizer_class": "LlamaTokenizerFast", "legacy": True, "add_prefix_space": True},
        {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False},
        {"tokenizer_class": "GemmaTokenizer", "pad_token": "<unk>", "mask_token": "<unk>"},
        {"add_prefix_space": False, "add_bos_token": False},
        {"added_tokens_decoder": {"2": {"content": "</s>", "special": True, "normalized": False, "lstrip": True}}},
    ],
    ids=str,
)
def test_the_settings_change_the_ids_as_for_autotokenizer(tmp_path, settings):
    save(tmp_path, family_tokenizer("llama2"), bos_token="<s>", eos_token="<unk>", **settings)
    oracle = AutoTokenizer.from_pretrained(tmp_path)
    assert_same_ids(tmp_path, lambda text: oracle(text).input_ids)


@pytest.mark.parametrize("model_type", ["llama", "mistral", "phi3", "gemma3_text"])
def test_the_model_type_has_its_say_in_the_tokenizers_class(tmp_path, model_type):
    named = {"tokenizer_class": None, "pad_token": "<unk>", "mask_token": "<unk>"}
    named |= {} if model_type == "gemma3_text" else {"tokenizer_class": "LlamaTokenizer"}
    size = save_tokenizer(tmp_path, family_tokenizer("llama2"), bos_token="<s>", eos_token="<unk>", **named)
    AutoConfig.for_model(model_type, vocab_size=size, pad_token_id=0).save_pretrained(tmp_path)
    oracle = AutoTokenizer.from_pretrained(tmp_path)
    assert_same_ids(tmp_path, lambda text: oracle(text).input_ids)


# What lies between « and » is what the model must generate.
TEMPLATES = {
    "llama2": ("{{ bos_token }}[INST] {{ m.content }} [/INST]", "«{{ ' ' + m.content | trim + ' ' + eos_token }}»"),
    "mistral": ("[INST] {{ m.content }}[/INST]", "«{{ ' ' + m.content | trim + eos_token }}»"),
    "gemma3": (
        "<start_of_turn>user\n{{ m.content }}<end_of_turn>\n<start_of_turn>model\n",
        "«{{ m.content | trim }}<end_of_turn>»{{ '\n' }}",
    ),
    "phi3": ("<|user|>\n{{ m.content }}<|end|>\n<|assistant|>\n", "«{{ m.content | trim }}<|end|>»{{ '\n' }}"),
    "phi4": ("<|im_start|>user\n{{ m.content }}<|im_end|><|im_start|>it\n", "«{{ m.content | trim }}<|im_end|>»"),
}


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_chats_targets_are_its_answers(tmp_path, family):
    question, answer = TEMPLATES[family]
    source = "{% for m in messages %}{% if m.role == 'user' %}" + question + "{% else %}" + answer + "{% endif %}"
    source += "{% endfor %}"
    eos = "<|im_end|>" if family == "phi4" else "</s>"
    plain = source.replace("«", "").replace("»", "")
    save(tmp_path, family_tokenizer(family), bos_token="<s>" * (family != "phi4") or None, eos_token=eos)
    (tmp_path / "chat_template.jinja").write_text(plain)
    oracle = AutoTokenizer.from_pretrained(tmp_path)

    texts = [f"a{hard_text(i % 7 * 60 if i % 9 == 0 else 4, i)}z".replace("<", "") for i in range(200)]
    messages = [{"role": ["user", "assistant"][i % 2], "content": text} for i, text in enumerate(texts)]
    chats = [messages[i : i + 4] for i in range(0, len(messages), 4)]
    found = tokenize(tmp_path, write_records(tmp_path / "chats.jsonl", [{"messages": each} for each in chats]), None)
    for chat, record in zip(chats, found, strict=True):
        parts = oracle.apply_chat_template(chat, chat_template=source, tokenize=False).replace("»", "«").split("«")
        is_answer = [i % 2 == 1 for i, part in enumerate(parts) for _ in part]
        expected = oracle("".join(parts), add_special_tokens=False, return_offsets_mapping=True)
        assert record["input_ids"] == expected.input_ids
        # A marker's offsets take in the white space that it strips, and a space mark after it has none of its own.
        text, labels = "".join(parts), []
        for token, (begin, end) in zip(expected.input_ids, expected.offset_mapping, strict=True):
            if token in oracle.added_tokens_decoder and text[begin:end].strip():
                end = begin + len(text[begin:end].rstrip())
            labels.append(token if any(is_answer[begin:end]) else IGNORED)
        assert record["labels"] == labels


def test_a_model_with_only_a_sentencepiece_file_is_told_how_to_convert_it(tmp_path):
    GPT2Config().save_pretrained(tmp_path)
    (tmp_path / "tokenizer.model").write_bytes(b"\n\x0e\n\x05<unk>")
    with pytest.raises(AssertionError, match=r"has tokenizer\.model but no tokenizer\.json.*save_pretrained"):
        command.fsdp("tokenize", None, model=tmp_path, data=write_records(tmp_path / "a.jsonl", [{"text": "a"}]))
