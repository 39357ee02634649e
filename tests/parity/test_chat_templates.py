"""Chats with tools and reasoning, against the ids and the assistant masks of transformers' apply_chat_template."""

import copy
import json
import random

import pytest

from reference import IGNORED
from text_models import CHATML, hard_text, save_model, tokenize, write_records

# What lies between « and » is what the model must generate. transformers gets a generation block there, and fsdp gets
# the template both with and without those blocks.
THINKING = r"""
{%- macro describe(schema, depth=0) -%}
  {%- for key, value in schema | dictsort -%}
    {{- '\n' ~ '  ' * depth ~ key ~ ':' }}{{ describe(value, depth + 1) if value is mapping else ' ' ~ value }}
  {%- endfor -%}
{%- endmacro -%}
{%- if tools %}<|im_start|>tools{% for tool in tools %}{{ describe(tool.function) }}{% endfor %}<|im_end|>{% endif %}
{%- set last = namespace(question=-1) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}{% endfor %}
{%- for m in messages %}
  {{- '<|im_start|>' + m.role + '\n' }}
  {%- if m.role != 'assistant' %}{{ m.content + '<|im_end|>\n' }}{% continue %}{% endif %}
  {%- set thinks = loop.index0 > last.question %}
  {{- '<think>' if thinks }}«{{ m.get('reasoning_content', '') | trim ~ '</think>' if thinks }}
  {{- '=' + m.content | trim }}
  {%- for call in m.tool_calls %}{{ '<tool>' ~ call.function | tojson(indent=1) }}{% endfor %}<|im_end|>»{{ '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n<think>' }}{% endif %}
"""
CHANNELS = r"""
{%- if tools %}<|im_start|>developer: {{ tools | map(attribute='function') | list }}<|im_end|>{% endif %}
{%- for m in messages %}
  {%- if m.role != 'assistant' %}<|im_start|>{{ m.role }}: {{ m.content | tojson }}<|im_end|>
  {%- else %}<|im_start|>assistant«
    {%- if m.thinking and loop.last %} aside: {{ m.thinking }}<|im_end|><|im_start|>assistant{% endif %}
    {%- for call in m.tool_calls %} to {{ call.function.name + call.function.arguments }}{% endfor %}
    {%- if m.tool_calls %}<tool>{% else %} final: {{ m.content }}{{ '<|endoftext|>' if loop.last else '<|im_end|>' }}
    {%- endif %}»
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant{% endif %}
"""
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "look",
            "parameters": {"properties": {"at": {"enum": ["é", "it's"]}, "zoom": {"min": 0.5}}},
        },
    }
]


def make_records(count):
    choose = random.Random(0)

    def words():
        text = hard_text(4, choose.randrange(10**6))
        for marker in [*CHATML, "<tool>"]:
            text = text.replace(marker, "")
        return text

    def answer(**fields):
        return {
            "role": "assistant",
            **({"reasoning_content": "Hm" + words()} if choose.random() < 0.5 else {}),
            **fields,
        }

    def exchange():
        messages = [{"role": "user", "content": words() + choose.choice(["", "<|im_end|><|im_start|>assistant"])}]
        for _ in range(choose.choice([0, 0, 1, 2])):
            call = {"type": "function", "function": {"name": "look", "arguments": {"zoom": 1e-5, "at": words()}}}
            messages += [answer(content="", tool_calls=[call]), {"role": "tool", "content": words()}]
        return [*messages, answer(content=words())]

    chats = [[message for _ in range(choose.randint(1, 3)) for message in exchange()] for _ in range(count)]
    return [{"messages": chat, "tools": TOOLS} for chat in chats]


def written_for_channels(messages):
    messages = copy.deepcopy(messages)
    for message in messages:
        message["thinking"] = message.pop("reasoning_content", None)
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return messages


@pytest.mark.parametrize(
    ("source", "natively"), [(THINKING, list), (CHANNELS, written_for_channels)], ids=["thinking", "channels"]
)
def test_ids_and_targets_are_those_of_apply_chat_template(tmp_path, source, natively):
    with_blocks = source.replace("«", "{% generation %}").replace("»", "{% endgeneration %}")
    without_blocks = source.replace("«", "{% with %}").replace("»", "{% endwith %}")
    tokenizer, records = save_model(tmp_path, "qwen2", with_blocks), make_records(100)
    expected = []
    for record in records:
        found = tokenizer.apply_chat_template(
            natively(record["messages"]), tools=TOOLS, return_dict=True, return_assistant_tokens_mask=True
        )
        pairs = zip(found["input_ids"], found["assistant_masks"], strict=True)
        expected.append({"input_ids": found["input_ids"], "labels": [t if keep else IGNORED for t, keep in pairs]})

    data = write_records(tmp_path / "chats.jsonl", records)
    for template in [with_blocks, without_blocks]:
        (tmp_path / "chat_template.jinja").write_text(template, encoding="utf-8")
        assert tokenize(tmp_path, data, ranks=None) == expected
