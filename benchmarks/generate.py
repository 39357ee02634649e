"""Times `fsdp generate` beside transformers, on the same cores and at several lengths of context, and prints a table.

Run it with a Python that has torch and transformers, while nothing else is running.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import time

import torch
import transformers

CONTEXTS = (16, 512, 2048)
TOKENS = 24
ROUNDS = 3


def median_gap_ms(arrivals: list[float]) -> float:
    return 1e3 * statistics.median(later - earlier for earlier, later in itertools.pairwise(arrivals))


def time_fsdp(fsdp: str, model: str, prompt: str, threads: int, dtype: str) -> float:
    """The command flushes each token, so each read after the prompt's brings one."""
    words = [fsdp, "generate", "--model", model, "--prompt", prompt, "--tokens", str(TOKENS), "--temperature", "0"]
    words += ["--device", "cpu", "--threads", str(threads), "--param-dtype", dtype]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, bufsize=0) as process:
        assert process.stdout is not None
        received, arrivals = 0, []
        while piece := process.stdout.read(1 << 16):
            received += len(piece)
            if received > len(prompt):
                arrivals.append(time.perf_counter())
    if process.returncode != 0 or len(arrivals) < TOKENS // 2:
        raise SystemExit(f"fsdp generate failed, or ended its text too soon to be timed. Try it with --model {model}")
    return median_gap_ms(arrivals)


class Arrivals:
    """A streamer for transformers. It gets the prompt first."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fsdp", help="the fsdp executable")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    counting = tokenizer(", ".join(map(str, range(1, max(CONTEXTS)))))["input_ids"]  # A model goes on with this.

    print("| Tokens of context | fsdp.cpp | transformers | Speed | fsdp.cpp in bf16 |\n|---|---|---|---|---|")
    for context in CONTEXTS:
        prompt, rounds = tokenizer.decode(counting[:context], skip_special_tokens=True), []
        for _ in range(ROUNDS):
            fp32, bf16 = (time_fsdp(options.fsdp, options.model, prompt, options.threads, d) for d in ("fp32", "bf16"))
            arrivals = Arrivals()
            inputs = tokenizer(prompt, return_tensors="pt")
            model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False, streamer=arrivals)
            rounds.append((fp32, median_gap_ms(arrivals.times[1:]), bf16))
        ours, theirs, half = (statistics.median(times) for times in zip(*rounds, strict=True))
        print(f"| {context:,} | {ours:.1f} ms | {theirs:.1f} ms | {theirs / ours:.2f}× | {half:.1f} ms |", flush=True)  # noqa: RUF001


if __name__ == "__main__":
    main()
