"""Runs pieces of Jinja through the command, with jinja2 as transformers sets it up for the oracle."""

import json
import random

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

import reference
from text_models import tokenize, write_records

VARIABLES = {
    "s": " Héllo, wörld ß 漢🙂\n",
    "quotes": 'it\'s "so" \\ \t\x01\x7f\xa0\u200b<&>',
    "nums": [3, -1, 2, 10, 2],
    "floats": [1.0, 0.1, -2.5, 1e16, 1e15, 1e-5, 0.0001, 123456.789, 1.5e300, -0.0],
    "d": {"b": 1, "A": [True, None], "items": {"z": "é"}, "c": {}, "e": []},
    "people": [{"name": "bo", "age": 3, "pet": {"kind": "cat"}}, {"name": "Al", "age": 3}, {"name": "cy", "age": 1}],
}

EXPRESSIONS = r"""
1 + 2 * 3 - 4 / 8, 7 // 2, -7 // 2, -7 % 3, 7 % -3, 2 ** 3 ** 2
2 ** -1, -2 ** 2, 7.5 // 2, -7.5 % 2, true + 1, +1_000
1 < 2 < 3, 1 < 3 < 2, 1 == 1.0, 'a' < 'é', [1, 2] < [1, 3], (1, 2) == [1, 2], d == dict(d), none == nothing
not 1 is none, 0 or '' or 'x', 1 and [] and 2, 'a' if 0, 'a' if 0 else 'b' if 1 else 'c', 1 ~ none ~ nothing ~ 2.0
'b' in d, 'ö' in s, 5 not in nums, 1 in nothing, 'a' 'b' "c", '\x41\u00e9\101\\\n', 'ab' * 2, 2 * [1], (1,), ()
{'a': {'b': 1}}, {1: 'x', 1.0: 'y', none: 2, 'k': 3}[1], floats, d, quotes, [quotes, "it's"], nums + [1], 1e3
s[1], s[-2], s[99], s[2:9], s[::-1], s[-3::-2], s[9:2]
nums[::2], nums[-2:], nums[3:0:-1], nums.0, nums[7], (1, 2)[1:]
d.b, d['items'].z, d.items is callable, d.c['items'] is defined, d.pop is defined, s.title is defined, none.x, s.x
d.get('b'), d.get('x'), d.get('x', 5), d.keys() | list
d.values() | first, d.items() | list, nums.index(2), nums.count(2)
s.strip(), s.lstrip(' H'), s.rstrip('\n🙂'), s.split(), s.split('l')
s.split('l', 1), s.rsplit(None, 2), s.rsplit('l', 1)
s.split(None, 1), ''.split(), ''.split('a'), 'aaa'.rsplit('aa')
'a\r\nb\n\nc\u2028'.splitlines(), 'a\nb'.splitlines(true)
s.startswith(' H'), s.endswith(('x', '\n')), s.startswith('é', 2)
s.find('w'), s.rfind('l'), s.find('l', 5), s.find('?')
s.count('l'), s.count(''), s.index('ß'), s.partition(','), s.rpartition('l'), s.partition('?'), s.rpartition('?')
s.replace('l', 'LL'), s.replace('l', '', 2), 'éa'.replace('', '-'), '-'.join(['a', 'b']), s.removeprefix(' H')
s.upper(), 'ÀΣ İ'.lower(), s.title(), "they're o-k ßa".title(), 'éA b'.capitalize(), "they're o-k (a)" | title
'a'.center(4, '*'), 'ab'.center(5), 'é'.ljust(3), 'é'.rjust(3, '.')
'-4'.zfill(4), 'x' | center(3), s.removesuffix('\n')
'12'.isdigit(), '²'.isdigit(), '²'.isdecimal(), ''.isalpha()
'é'.isalpha(), 'a1'.isalnum(), ' \n'.isspace(), 'a1'.islower()
'%s|%5s|%-5r|%d|%05.1f|%+d|%x|%e|%g|%%|%.2s' % ('a', 'é', 'c', 3.9, -2.25, 4, 255, 1234.5, 1e-5, 'ééé'), '%s' % nums
'%(b)s' % d, '%s-%s' | format(1, 'a'), '%(a)03d' | format(a=7)
'{} {!r} {{}} {k}'.format(1, 'a', k=[1]), '{1}{0}'.format(1, 2)
'{:>4}|{:*^6}|{:04d}|{:.2f}|{:,}|{:+.1%}|{:.2}|{:6}|{:b}'.format('é', 'ab', -5, 2.675, 1234567, 0.256, 'abc', 1.5, 5)
nothing | default('x'), '' | default('x'), '' | d('x', true)
none | default(1), nothing | length, s | length, d | count
'3' | int, ' -3.9 ' | int, 'x' | int(7), 2.9 | int, none | int
'1e3' | float, 'x' | float, 2 | float, true | int, -3 | abs
2.5 | round, 2.675 | round(2), 2.1 | round(0, 'ceil'), 7 | round
nums | sum, people | sum('age', 1), nums | min, nums | max
people | max(attribute='name'), [] | min, nums | sort, nums | sort(true)
['b', 'A', 'a'] | sort, people | sort(attribute='age')
['b', 'B', 'a'] | sort(case_sensitive=true), nums | unique | list
['a', 'A'] | unique | list, d | dictsort, d | items | list
{'a': 2, 'b': 1} | dictsort(by='value'), {2: 0, 1: 0} | dictsort(reverse=true)
nums | reverse | list, s | reverse, d | list
nums | first, nums | last, s | first, s | last, d | last, [] | first
nums | join, nums | join(', '), people | join('/', 'name')
people | map(attribute='name') | map('upper') | list
people | map(attribute='pet', default=0) | list, none | map('x') | list
['a-'] | map('replace', '-', '+') | list, nums | select('odd') | list
nums | reject('gt', 2) | list, [0, 1] | select | list
people | selectattr('age', 'equalto', 3) | list | length
people | rejectattr('pet') | list, people[:1] | map(attribute='pet.kind') | first
people | selectattr('pet', 'defined') | first, nums | select('in', [2]) | list, 'yes' if [] | select else 'no'
'a\n\nb\n' | indent, 'a\n\nb' | indent(2, true)
'a\n\nb' | indent('>', blank=true), s | trim, s | trim(' \n🙂'), 5 | trim
s | replace('l', 1), d | string, s | upper, s | lower
s | capitalize, 'one two three four five' | truncate(12, leeway=0)
quotes | e, '<' + '<' | safe, ('<' | safe + '<') | string, '<' ~ '<' | safe, '<' | safe | e, '<' + '<' | safe | trim
d | tojson, d | tojson(indent=2), d | tojson(indent=0)
d | tojson(sort_keys=true, separators=(',', ':')), floats | tojson
quotes | tojson, s | tojson(ensure_ascii=true), quotes | tojson(true), {1: none, none: (1,)} | tojson(indent='\t')
range(3) | list, range(5, 0, -2) | list, range(4)[1:] | list
dict(a=1), dict([('a', 1)], b=2), range(*[1, 3]) | list
1 is integer, true is integer, true is number, 1.0 is float
d is mapping, d is sequence, s is iterable, 1 is iterable
nothing is iterable, none is sameas none, 0 is sameas false
1 is true, 4 is divisibleby 2, 3 is even, 1 is in nums, s is lower
""".strip().splitlines()

STATEMENTS = [
    "a\n  {% if true %}\n b\n  {% endif %}\n {{ 1 }}\n  {# note #}\n\n",
    "a \n{%- if true -%} \n b {#- c -#}\n {%+ endif +%}\n{ } {{- 1 -}} \r\n x {% if 1 %} y {% endif %} z",
    "  {% raw %}\n{{ a }} {% if %}\n  {% endraw %}\n|{% raw -%} b {%- endraw %}",
    "{% if 0 %}a{% elif nothing %}b{% elif 1 %}c{% else %}d{% endif %}{% if 0 %}{{ 1 | no_such_filter }}{% endif %}",
    "{% set x = 1 %}{% for n in nums %}{{ x }}{% set x = n %}{{ x }}{% endfor %}{{ x }}{{ n }}",
    "{% set a, (b, c) = 1, 'xy' %}{{ a, b, c }}{% for k, v in d.items() %}{{ k }}={{ v }};{% endfor %}",
    "{% for n in nums if n > 0 %}{{ [loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first, loop.last] }}"
    "{{ loop.length }}{{ loop.previtem }}{{ loop.nextitem }}{{ loop.cycle('a', 'b') }}{% endfor %}",
    "{% for n in nums %}{% if n < 0 %}{% continue %}{% elif n > 5 %}{% break %}{% endif %}{{ n }}{% endfor %}",
    "{% for n in [] %}a{% else %}b{% endfor %}{% for n in nothing %}c{% endfor %}",
    "{% for c in 'é漢' %}{{ c }}.{% endfor %}",
    "{% for n in nums %}{% break %}{% else %}unfinished{% endfor %}",
    "{% for p in people %}{% for n in [1, 2] %}{{ loop.index }}{% endfor %}{{ loop.index }}{% endfor %}",
    "{% set ns = namespace(n=0, all=[]) %}{% for n in nums if ns.n < 4 %}{% set ns.n = ns.n + n %}"
    "{% set ns.all = ns.all + [n] %}{% endfor %}{{ ns.n }}{{ ns['all'] }}{{ ns.other }}",
    "{% set once = nums | select %}{{ once | first }}{{ once | list }}{{ once | list }}",
    "{% macro f(a, b=a * 2, c=none) %}[{{ a }} {{ b }} {{ c }} {{ late }}]{% set own = 1 %}{% endmacro %}"
    "{% set late = 9 %}{{ f(1) }}{{ f(1, c=3) | length }}{{ f(b=1, a=2) + '!' }}{{ f(**{'a': 5}) }}{{ own }}",
    "{% macro f(x) %}{{ x is defined }}{{ n }}{% endmacro %}{% for n in [1] %}{{ f() }}{% endfor %}",
    "{% macro f(a) %}{{ varargs }}{{ kwargs }}{% endmacro %}{{ f(1, 2, k=3) }}",
    "{% macro walk(x) %}{% if x is mapping %}{% for k in x %}{{ k }}({{ walk(x[k]) }}){% endfor %}"
    "{% else %}{{ x }}{% endif %}{% endmacro %}{{ walk(d) }}",
    "{% macro box(w) %}<{{ caller(w) }}>{% endmacro %}{% for n in [1, 2] %}{% call(v) box(5) %}{{ v + n }}{% endcall %}"
    "{% endfor %}",
    "{% set t %} a{{ 1 }} {% set u = 2 %}{% endset %}[{{ t }}]{{ u }}{% set t | trim | upper %} b {% endset %}{{ t }}",
    "{% filter upper | replace('A', '-') %}ab{{ s }}{% endfilter %}{% with s = 1, t = s %}{{ s }}{{ t }}{% endwith %}",
    "{% generation %}{% set g = 1 %}{{ g }}{% endgeneration %}{{ g }}{{ strftime_now('%Y%z') | length }}",
]


def random_white_space_templates(count):
    choose = random.Random(0)

    def tag(start, inner, end):
        controls = ["", "", "-"] if start == "{{" else ["", "", "-", "+"]
        return f"{start}{choose.choice(controls)} {inner} {choose.choice(controls)}{end}"

    def piece():
        tags = [tag("{%", "set a = 1", "%}"), tag("{{", "1", "}}"), tag("{#", "note", "#}")]
        return choose.choice([*tags, " ", "\t", "\n", "\n", "\u3000", "x"])

    return ["".join(piece() for _ in range(10)) for _ in range(count)]


def random_slices(count):
    choose = random.Random(1)
    bounds = ["", *map(str, range(-7, 8))]
    steps = ["", "1", "2", "-1", "-3", "99", "-99"]
    parts = [":".join([*choose.choices(bounds, k=2), choose.choice(steps)]) for _ in range(count)]
    return [f"{{{{ 'aé漢🙂b'[{part}], nums[{part}] }}}}" for part in parts]


PIECES = {
    "expressions": ["{{ [" + line + "] }}" for line in EXPRESSIONS],
    "statements": STATEMENTS,
    "white_space": random_white_space_templates(200),
    "slices": random_slices(200),
}


@pytest.mark.parametrize("kind", PIECES)
def test_templates_write_what_jinja2_does(tmp_path, kind):
    """All pieces go into one template, before a chat, and a model that reads bytes spells the result."""
    divider = "\n-----\n"
    blocks = ["{% with %}" + piece + "{% endwith %}{{ " + json.dumps(divider) + " }}" for piece in PIECES[kind]]
    constants = "".join(f"{{% set {name} = {value!r} %}}" for name, value in VARIABLES.items())
    source = constants + "".join(blocks) + "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>\n{% endfor %}"
    chat = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    reference.random_model(vocab_size=256).config.save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(source, encoding="utf-8")
    data = write_records(tmp_path / "chat.jsonl", [{"messages": chat}])

    [sample] = tokenize(tmp_path, data, ranks=None)
    ours = bytes(sample["input_ids"]).decode().split(divider)
    theirs = render_jinja_template([chat], chat_template=source)[0][0].split(divider)
    assert len(ours) == len(theirs) == len(blocks) + 1
    for piece, one, other in zip(PIECES[kind], ours, theirs, strict=False):
        assert one == other, piece
