import tracemalloc

import pytest

from deltafold.functional.core.errors import InputError
from deltafold.runtime.text import sandbox
from support.data_files import BYTES, user


def render(source):
    return BYTES.with_template(source).render([user("hi")])


def repeat(step, start="'ab'"):
    return f"{{% set n = namespace(x={start}) %}}{{% for _ in range(99) %}}{{% set n.x = {step} %}}{{% endfor %}}"


@pytest.mark.parametrize(
    "source",
    [
        "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% for n in [60] recursive %}{% if n %}{{ loop([n - 1, n - 1]) }}{% endif %}{% endfor %}",
        "{{ range(99999) | map('string') | select('in', 'a1' * 10**6) | list }}",
        "{{ ([[1] * 9] * 99999) | sum(start=[]) }}",
    ],
)
def test_a_template_that_never_ends_is_stopped(source, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.05)
    with pytest.raises(InputError, match="did not end"):
        render(source)


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'a' * 10**9 }}",
        "{{ ['a' * 9999] * 9999 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a' | center(999999999) }}",
        "{{ 'a'.ljust(999999999) }}",
        "{{ ['a'] | map('center', 999999999) | list }}",
        "{{ '%999999999d' % 1 }}",
        "{{ '{:999999999}'.format(1) }}",
        "{{ '{:{}}'.format(1, 999999999) }}",
        "{{ [1] | tojson(indent=999999999) }}",
        "{{ ('a' * 30000).replace('a', 'b' * 30000) }}",
        "{{ range(30000) | join('b' * 30000) }}",
        "{{ range(30000) | map('string') | join('b' * 30000) }}",
        "{% set s = 'a' * 30000 %}{% for _ in range(30000) %}{{ s }}{% endfor %}",
        "{{ ('a ' * 9999) | wordwrap(1, wrapstring='b' * 9999) }}",
        "{{ ('www.a.org ' * 3000) | urlize(target='b' * 30000) }}",
        "{{ ('a' * 9999).translate({97: 'b' * 9999}) }}",
        "{{ ('\\t' * 9999).expandtabs(9999) }}",
        "{{ ('a' * 9999).encode().replace('a'.encode(), ('b' * 9999).encode()) }}",
        "{{ ('a\\n' * 9999) | indent(9999) }}",
        "{{ ('a\\n' * 9999) | indent('b' * 9999) }}",
        "{{ ('{0}' * 9999).format('b' * 9999) }}",
        "{{ ('{0:9999}' * 5000).format(1) }}",
        "{{ ('%(a)s' * 9999) % {'a': 'b' * 9999} }}",
        "{{ range(3000) | list | tojson(indent=9999) }}",
        "{{ range(3000) | list | tojson(separators=('b' * 30000, ':')) }}",
        "{{ strftime_now('%99Y' * 9999) }}",
        "{{ 1.5 | round(999999999, 'ceil') }}",
        "{{ range(9999) | map('center', 9999) | list }}",
        "{{ range(9999) | map('string') | map('batch', 999, 1) | map('list') | list }}",
        pytest.param("{% set s = 'a' * 30000 %}{{ s" + " ~ s" * 999 + " }}", id="a long concatenation"),
        "{% macro f() %}{% for _ in range(99999) %}" + "a" * 99 + "{% endfor %}{% endmacro %}{{ f() | length }}",
        repeat("n.x ~ n.x"),
        repeat("n.x + n.x"),
        repeat("[n.x, n.x]"),
        repeat("dict(a=n.x, b=n.x)"),
        repeat("n.x | tojson"),
        repeat("n.x * n.x", start="3"),
    ],
)
def test_a_template_cannot_fill_the_memory(source, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_CHARACTERS", 1 << 16)
    monkeypatch.setattr(sandbox, "MAX_TOTAL", 1 << 22)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=r"too much text|64 bits"):
            render(source)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "source",
    [
        "{{ ('a' * 30000).replace('a', 'b' * 30000) }}",
        "{{ ('a\\n' * 15000) | indent(30000) }}",
        "{% set s = 'a' * 10**6 %}{% for _ in range(500) %}{{ s }}{% endfor %}",
        "{% for _ in range(99999) %}" + "a" * 9999 + "{% endfor %}",
    ],
    ids=lambda value: value[:40],
)
def test_a_huge_value_is_refused_before_it_is_made(source):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="too much text"):
            render(source)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_large_operands_with_a_small_result_are_allowed():
    source = """{% set a, b = 'a' * 10**5, 'b' * 10**5 %}
    {{- (a ~ '{}').replace('{}', b) | length }} {{ a.replace(b, '') | default(b) | length }} {{ a.startswith(b) }}
    {{- ' {} {}'.format(a, b) | length }} {{ [a, b] | join('-' * 999) | length }} {{ a | truncate(50000) | length }}
    {{- ' %d' % 1700000000 }} {{ 1.5 * 10**9 }} {{ 7 % 10**9 }}"""
    assert render(source) == "200000 100000 False200002 200999 50000 1700000000 1500000000.0 7"


def test_namespaces_that_hold_each_other_print_short():
    assert render(repeat("namespace(a=n.x, b=n.x)") + "{{ n.x }}") == "<Namespace>"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{% include 'secrets' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        ("{{ " + "(" * 2000 + "1" + ")" * 2000 + " }}", "nested too deeply"),
        ("\n{% if %}", "line 2 of the chat template"),
        ("{{ raise_exception('No.') }}", "refuses this chat: No."),
    ],
    ids=lambda value: value[:24],
)
def test_a_failing_template_says_why(source, cause):
    with pytest.raises(InputError, match=cause):
        render(source)


def test_guards_leave_ordinary_jinja_as_transformers_renders_it():
    from transformers.utils.chat_template_utils import render_jinja_template

    source = """
    {% set block | upper %}a{{ 7 % 4 }}{% endset %}{{ block }}
    {% filter trim %} b {% endfilter %}
    {% for key, value in {'x': (1, 2), 'y': ['<é>']}.items() if key != 'z' %}
        {{ loop.index }}/{{ loop.length }} {{ value | tojson(indent=2) }} {{ '%s:%03d' % (key, 2 ** 3) }}
        {% if loop.last %}{% break %}{% endif %}
    {% endfor %}
    {% macro wrap() %}[{{ caller() }}]{% endmacro %}{% call wrap() %}{{ '-' * 3 }}{% endcall %}
    {{ messages | map(attribute='role') | join(', ') }} {{ '{}!'.format('a').replace('a', 'b') | indent(2, true) }}
    {{ 1 ~ missing ~ none ~ [2] ~ 'abc'[::-1] }} {{ [[1], [2]] | sum(start=[]) }} {{ 1.26 | round(1) }}
    {{ ['ab', 'c'] | map('reverse') | select('string') | list }} {{ strftime_now('%%') }} {{ 'a\\nb' | indent('> ') }}
    {{ 'a b c' | wordwrap(3) }} {{ [1] | pprint }} {{ 'see www.a.org' | urlize }} {{ 'a\\tb'.expandtabs(4) }}
    {{ 'é'.encode() | length }} {{ 'ab'.translate({97: 'c'}) }} {{ 10**6 * 10**6 }} {{ 'y' if [] | select else 'n' }}
    {{ ', '.join(messages | map(attribute='content')) }} {{ [1, 2] | tojson(separators=(',', ':')) }}
    """
    assert render(source) == render_jinja_template([[user("hi")]], chat_template=source)[0][0]
