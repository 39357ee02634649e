"""Files that the usual Python libraries write give the tokens of the same records in JSON Lines."""

import bz2
import csv
import datetime
import gzip
import json
import lzma
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import command

# The module was built on this copy of pyarrow, which scripts/test --parity installs apart from PyTorch.
cache = command.EXECUTABLE.parents[1] / "CMakeCache.txt"
if cache.exists() and (folder := re.search(r"^FSDP_PYARROW_DIR:\w+=(.+)$", cache.read_text(), re.M)):
    sys.path.append(str(Path(folder[1]).parent))
import pyarrow as pa  # noqa: E402
import pyarrow.parquet as pq  # noqa: E402

PIECES = ["a", "word", " ", ",", ";", "|", "\t", "\n", '"', "'", "\\", "é", "漢", "🙂"]


def random_pairs(count, seed=0):
    draw = random.Random(seed)
    return [
        {key: "".join(draw.choices(PIECES, k=draw.randint(0, 8))) + "x" for key in ("prompt", "completion")}
        for _ in range(count)
    ]


def tokenize(data, ranks=None):
    words = [command.EXECUTABLE, "tokenize", "--model", "gpt-nano", "--json", *command.spell({"data": data})]
    return [json.loads(line) for line in command.launch(ranks, words).stdout.splitlines()]


def refusal(data):
    words = [command.EXECUTABLE, "tokenize", "--model", "gpt-nano", "--data", data]
    result = subprocess.run(words, capture_output=True, text=True, timeout=60, check=False)
    assert result.returncode == 1, result.stderr
    return result.stderr


def in_bytes(pairs):
    samples = [(list(pair["prompt"].encode()), [*pair["completion"].encode(), 0]) for pair in pairs]
    return [{"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer} for prompt, answer in samples]


def write_ipc(path, table, new=pa.ipc.new_stream, **options):
    with new(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=7)
    return path


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("FSDP_CACHE", str(tmp_path_factory.mktemp("cache")))


def test_every_dialect_of_pythons_csv_module_gives_the_records(tmp_path):
    pairs, files = [], 0
    for delimiter in ",;\t|":
        for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL):
            for encoding in ("utf-8", "utf-8-sig", "utf-16"):
                rows = random_pairs(40, seed=files)
                with (tmp_path / f"{files:02}.csv").open("w", newline="", encoding=encoding) as file:
                    writer = csv.DictWriter(file, ["prompt", "completion"], delimiter=delimiter, quoting=quoting)
                    writer.writeheader()
                    writer.writerows(rows)
                pairs += rows
                files += 1
    assert tokenize(tmp_path) == in_bytes(pairs)


def test_json_as_python_writes_and_compresses_it_gives_the_records(tmp_path):
    pairs = random_pairs(20)
    documents = [json.dumps(pairs), json.dumps(pairs, indent=2, ensure_ascii=False), json.dumps({"data": pairs})]
    for number, (document, codec) in enumerate(zip(documents, (gzip, lzma, bz2), strict=True)):
        (tmp_path / f"{number}.json").write_bytes(codec.compress(document.encode()))
    assert tokenize(tmp_path / "*.json") == in_bytes(pairs * 3)


@pytest.mark.parametrize("ranks", [None, 3])
def test_parquet_and_arrow_give_the_records_whatever_else_they_hold(tmp_path, ranks):
    pairs = random_pairs(100)
    table = pa.Table.from_pylist(pairs)
    unused = {
        "blob": pa.array([b"\xff\0" * 100_000] * 100).dictionary_encode(),
        "when": pa.array([datetime.datetime(2024, 1, 2)] * 100, pa.timestamp("us", "UTC")),
        "score": pa.array([float("nan"), None] * 50),
        "tags": pa.array([[(1, "one")]] * 100, pa.map_(pa.int32(), pa.string())),
    }
    wide = pa.table(
        {"prompt": table["prompt"].dictionary_encode(), "completion": table["completion"].cast(pa.large_string())}
        | unused
    )
    pq.write_table(table, tmp_path / "0.parquet", row_group_size=33)
    pq.write_table(wide, tmp_path / "1.parquet", compression="zstd")
    (tmp_path / "2.parquet.gz").write_bytes(gzip.compress((tmp_path / "0.parquet").read_bytes()))
    write_ipc(tmp_path / "3.arrow", wide)
    write_ipc(tmp_path / "4.feather", table, pa.ipc.new_file, compression="lz4")
    assert tokenize(tmp_path, ranks) == in_bytes(pairs * 5)


def test_nested_columns_give_the_chats_of_json_lines(tmp_path):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "No", "weight": 0}]
    chats = [{"messages": [*turns, turns[0], {"role": "assistant", "content": f"é {i}"}]} for i in range(70)]
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    pq.write_table(pa.Table.from_pylist(chats), tmp_path / "structs.parquet")
    as_json = pa.array([json.dumps(chat["messages"], indent=1) for chat in chats], pa.json_())
    write_ipc(tmp_path / "json.arrow", pa.table({"messages": as_json}))
    expected = tokenize(tmp_path / "chats.jsonl")
    assert len(expected) == 70
    assert tokenize([tmp_path / "structs.parquet", tmp_path / "json.arrow"]) == expected * 2


def test_a_bad_row_and_a_damaged_file_are_named(tmp_path):
    table = pa.table({"text": ["a"] * 70 + [None], "id": range(71)})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=9)
    assert "a.parquet, row 71: " in refusal(tmp_path / "a.parquet")
    for path in (tmp_path / "a.parquet", write_ipc(tmp_path / "a.arrow", table)):
        path.write_bytes(path.read_bytes()[:-8])
        assert f"{path.name} cannot be read as " in refusal(path)


def test_numpy_files_of_every_integer_type_give_their_tokens(tmp_path):
    tokens = np.random.default_rng(0).integers(128, size=50)
    dtypes = ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8"]
    for dtype in dtypes:
        np.save(tmp_path / dtype, tokens.astype(dtype))
    bare = command.write_tokens(tmp_path / "tokens.bin", np.tile(tokens, len(dtypes)))
    assert tokenize(tmp_path / "*.npy") == tokenize(bare)
