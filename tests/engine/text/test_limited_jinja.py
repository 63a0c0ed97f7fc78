"""A template within the limits renders as Jinja renders it, and any other is stopped."""

import tracemalloc

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError

from engine.limits import OverLimitError, TimeLimit
from engine.text.limited_jinja import LimitedJinja

JINJA = ImmutableSandboxedEnvironment(extensions=["jinja2.ext.loopcontrols"])
LIMITED = LimitedJinja(JINJA)
ROW = {"q": "a <b>\tc\nd", "n": 10**9, "rows": [{"k": 2, "v": "x"}, {"k": 1, "v": "y"}], "long": "word " * 40_000}


@pytest.mark.parametrize(
    "source",
    [
        "{% for a, b in [(1, 2), (3, 4)] if a %}{{ loop.index }}/{{ loop.length }}: {{ a ** b % 5 * '-' }}{% endfor %}",
        "{% for x in [[1, [2]], 3] recursive %}{{ x if x is number else loop(x) }}{% else %}none{% endfor %}",
        "{% macro m(a, b=[1]) %}{{ a ~ b }}{{ caller() }}{% endmacro %}{% call m(1) %}c{% endcall %}",
        "{{ rows | sort(attribute='k') | map(attribute='v') | map('upper') | join(', ') }}{{ q[1:3] }}{{ q[::-1] }}",
        "{{ '%s %05d' % (q, n) }}{{ '{} {:>4} {a}'.format(n, 1, a=q) }}{{ '%(k)s' | format(k=n) }}{{ '-'.join(q) }}",
        "{{ rows | tojson(indent=2) }}{{ q | indent(2, first=true) | wordwrap(3) | replace('a', 1) | center(30) }}",
        "{% set t | upper %}{{ q }}{% endset %}{% filter trim %} {{ t }} {% endfilter %}{{ missing | default('-') }}",
        "{% autoescape true %}{{ q ~ (q | safe) }}{{ [q, q] | join }}{% endautoescape %}{{ {'a': q}.items() | list }}",
        "{% for x in rows | batch(3, 0) %}{% set y = x %}{{ q.replace('a', 'b') }}{{ y }}{% break %}{% endfor %}",
        "{% set s = namespace(t='') %}{% for _ in range(3000) %}{% set s.t = s.t + q * 9 %}{% endfor %}{{ s.t }}",
        "{% for _ in range(1500) if 'x' in long.lower() %}{% endfor %}{{ long.split() | unique | list }}",
    ],
)
def test_a_template_within_the_limits_renders_as_it_would_without_them(source):
    assert LIMITED.compile(source).render(ROW) == JINJA.from_string(source).render(ROW)


@pytest.mark.parametrize(
    "expression",
    [
        "q * n",
        "n * [q]",
        "'a' * 1000000000",
        "9 ** n",
        "([long] * 9999) | string",
        "[long] * 9999",
        "q ~ [long] * 9999",
        "'%1000000000s' % q",
        "'%*s' % (n, q)",
        "'%1000000000s' | format(q)",
        "'{:{}}'.format(q, n)",
        "'{q:1000000000}'.format_map({'q': q})",
        "('{0}' * 9999).format(long)",
        "'a' | center(1000000000)",
        "q.ljust(n)",
        "q.encode().zfill(n)",
        "q.expandtabs(n)",
        "long.replace('w', long)",
        "long | replace('', long)",
        "long.translate({119: long})",
        "long.join(long)",
        "range(999) | select | join(long)",
        "q | indent(n)",
        "rows | tojson(n)",
        "long | wordwrap(1, wrapstring=long)",
        "rows | batch(n, 0) | list",
        "rows | slice(n) | list",
        "5 | round(-n)",
        "n.to_bytes(n, 'big')",
        "lipsum(n)",
    ],
)
def test_a_value_that_would_be_too_large_is_never_made(expression):
    tracemalloc.start()
    try:
        with pytest.raises(OverLimitError, match="more than the limit"):
            LIMITED.compile("{{ " + expression + " }}").render(ROW)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 20_000_000


@pytest.mark.parametrize(
    "source",
    [
        "{% for _ in range(999) %}{{ long }}{% endfor %}",
        "{% set t %}{% for _ in range(99999) %}" + "text " * 999 + "{% endfor %}{% endset %}",
        "{% set s = namespace(t=q) %}{% for _ in range(25) %}{% set s.t = s.t + s.t %}{% endfor %}",
        "{% set s = namespace(t=n) %}{% for _ in range(15) %}{% set s.t = s.t * s.t %}{% endfor %}",
        "{% set s = namespace(t=[]) %}{% for i in range(1500) %}{% set s.t = [s.t[1:], long ~ i] %}{% endfor %}",
        "{{ range(1500) | map('center', 200000) | max | length }}",
    ],
)
def test_a_template_that_grows_step_by_step_is_stopped(source):
    with pytest.raises(OverLimitError, match="more than the limit"):
        LIMITED.compile(source).render(ROW)


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in long %}{% for b in q %}{% endfor %}{% endfor %}",
        "{% for a in long if a ~ 'x' in long %}{% endfor %}",
        "{% macro m(k) %}{% if k %}{{ m(k - 1) }}{{ m(k - 1) }}{% endif %}{% endmacro %}{{ m(20) }}",
        "{{ long | replace(' ', '') | wordwrap(1) }}",
        "{{ (['wordy'] * 9999) | select('in', long) | list }}",
    ],
)
def test_a_slow_template_is_stopped_and_the_next_one_is_not(source):
    with pytest.raises(OverLimitError, match="longer than the limit"), TimeLimit(0.01):
        LIMITED.compile(source).render(ROW)
    assert LIMITED.compile("{{ n + 1 }}").render(ROW) == "1000000001"


@pytest.mark.parametrize("source", ["{{ rows.append(1) }}", "{{ rows | map(attribute='__class__.__name__') | join }}"])
def test_the_sandbox_still_holds(source):
    with pytest.raises(SecurityError):
        LIMITED.compile(source).render(ROW)
