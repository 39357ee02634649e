"""Small tokenizers with the pipelines of today's families, as the contents of a tokenizer.json."""

import functools
import json

from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from text_models import WORDS, hard_text, train_tokenizer

MARK = "▁"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CASED_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+SUFFIX|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*SUFFIX"
    r"|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = CASED_WORDS.replace("SUFFIX", "").replace("DIGITS", r"\p{N}")
O200K = CASED_WORDS.replace("SUFFIX", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?").replace("DIGITS", r"\p{N}{1,3}")
QWEN35 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def sequence(key, *steps):
    return {"type": "Sequence", key: list(steps)}


def replace(old, new, kind="String"):
    return {"type": "Replace", "pattern": {kind: old}, "content": new}


def split(pattern, behavior="Isolated", invert=False, kind="Regex"):
    return {"type": "Split", "pattern": {kind: pattern}, "behavior": behavior, "invert": invert}


def metaspace(scheme, splits=False):
    return {"type": "Metaspace", "replacement": MARK, "prepend_scheme": scheme, "split": splits}


def byte_level(*steps, **options):
    last = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False} | options
    return sequence("pretokenizers", *steps, last)


def add_token(file, content, **flags):
    """Adds a special token, or changes the one that is there."""
    ids = file["model"]["vocab"] | {each["content"]: each["id"] for each in file["added_tokens"]}
    token = {"id": ids.get(content, len(ids)), "content": content, "special": True}
    token |= dict.fromkeys(["normalized", "lstrip", "rstrip", "single_word"], False) | flags
    others = [each for each in file["added_tokens"] if each["content"] != content]
    file["added_tokens"] = sorted([*others, token], key=lambda each: each["id"])
    return file


@functools.cache
def trained(kind):
    if kind != "pieces":
        return train_tokenizer(kind).to_str()
    # Merges span spaces, and the rarer characters get no token.
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
    first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=1200, special_tokens=first, limit_alphabet=90, show_progress=False)
    tokenizer.train_from_iterator([hard_text(6, seed).replace("\n", "") for seed in range(3000)], trainer)
    return tokenizer.to_str()


def pieces(normalizer=None, pre_tokenizer=None, strips=True, **model):
    """As in a converted SentencePiece model, a token is the merge of any two that spell it, in the order of the ids."""
    file = json.loads(trained("pieces"))
    ids = file["model"]["vocab"]
    halves = [(token[:at], token[at:]) for token in sorted(ids, key=ids.get)[259:] for at in range(1, len(token))]
    merges = [pair for pair in halves if pair[0] in ids and pair[1] in ids]
    file["model"] |= {"merges": merges, "unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True} | model
    strip = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] if strips else []
    start, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    return file | {
        "added_tokens": file["added_tokens"][:3],
        "normalizer": normalizer,
        "pre_tokenizer": pre_tokenizer,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, text],
            "pair": [start, text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "decoder": sequence("decoders", replace(MARK, " "), {"type": "ByteFallback"}, {"type": "Fuse"}, *strip),
    }


def family_tokenizer(family):
    legacy = sequence("normalizers", {"type": "Prepend", "prepend": MARK}, replace(" ", MARK))
    if family == "llama2":
        return pieces(legacy)
    if family == "mistral":
        return add_token(add_token(pieces(pre_tokenizer=metaspace("first")), "[INST]"), "[/INST]")
    if family == "gemma3":
        file = pieces(replace(" ", MARK), split(" ", "MergedWithPrevious", kind="String"), strips=False)
        for content in ["\n", "\n\n", MARK * 2, "<tool>"]:
            add_token(file, content, special=False)
        return add_token(add_token(file, "<start_of_turn>"), "<end_of_turn>")
    if family == "phi3":
        file = add_token(add_token(pieces(legacy), "</s>", rstrip=True, special=False), "<|endoftext|>")
        for content in ["<|assistant|>", "<|end|>", "<|user|>"]:
            add_token(file, content, rstrip=True)
        return file
    if family == "phi4":
        file = json.loads(trained("gpt2")) | {"pre_tokenizer": byte_level(split(O200K, "Removed", invert=True))}
        return add_token(add_token(file, "<|im_end|>", lstrip=True, rstrip=True), "<|end|>", rstrip=True)
    if family == "tekken":
        return json.loads(trained("llama3")) | {"pre_tokenizer": byte_level(split(TEKKEN))}
    if family == "qwen3_5":
        return json.loads(trained("qwen2")) | {"pre_tokenizer": byte_level(split(QWEN35))}
    if family == "smollm3":
        words = split(WORDS.replace("DIGITS", r"\p{N}{1,3}"))
        return json.loads(trained("llama3")) | {"pre_tokenizer": byte_level(words), "post_processor": None}
    return json.loads(trained(family))


def save_tokenizer(folder, file, **settings):
    """Returns the size of the vocabulary."""
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(file))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"} | settings))
    return len(file["model"]["vocab"].keys() | {each["content"] for each in file["added_tokens"]})
