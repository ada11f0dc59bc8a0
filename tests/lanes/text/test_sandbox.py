"""A chat template ends soon, and makes nothing huge."""

import tracemalloc

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lanec import Error
from lanec.lanes.text import sandbox
from lanec.lanes.text.chat import render

HELLO = [{"role": "user", "content": "hello"}, {"role": "assistant", "content": None, "tool_calls": [{"a": "<"}]}]
LOOP = "{% for i in range(100000) %}BODY{% endfor %}"


def growing(step):
    return "{% set ns = namespace(x='aa') %}" + LOOP.replace("BODY", f"{{% set ns.x = {step} %}}")


@pytest.mark.parametrize(
    "template",
    [
        "{% set n = range(100000) %}" + "{% for i in n %}" * 3 + "{% endfor %}" * 3,
        "{% macro f(n) %}{% if n %}{% set a = f(n - 1), f(n - 1) %}{% endif %}{% endmacro %}{{ f(50) }}",
    ],
)
def test_time_is_limited(template, monkeypatch):
    monkeypatch.setattr(sandbox, "MOST_SECONDS", 0.02)
    with pytest.raises(Error, match=r"the chat template takes more than 0\.02 seconds"):
        render(template, HELLO, {})


@pytest.mark.parametrize(
    "template",
    [
        LOOP.replace("BODY", "some words " * 50),
        "{% set kept %}" + LOOP.replace("BODY", "{{ 'a' * 500 ~ i }}") + "{% endset %}",
        *map(growing, ["ns.x ~ ns.x", "ns.x + ns.x", "[ns.x, ns.x] | join", "ns.x.replace('a', ns.x)"]),
        *map(growing, ["ns.x | replace('a', ns.x)", "ns.x.join(ns.x)", "'%s%s' % (ns.x, ns.x)"]),
        *(f"{{{{ {made} }}}}" for made in ["'a' * 10**9", "10**9 * [1]", "9 ** (9**9)", "'a' | center(10**9)"]),
        *(f"{{{{ {made} }}}}" for made in ["'a'.ljust(10**9)", "[1] | tojson(indent=10**9)", "lipsum(10**9)"]),
        *(f"{{{{ {made} }}}}" for made in ["'%999999999s' % 1", "'{:>999999999}'.format(1)"]),
    ],
)
def test_size_is_limited(template, monkeypatch):
    monkeypatch.setattr(sandbox, "MOST_CHARACTERS", 200_000)
    tracemalloc.start()
    try:
        with pytest.raises(Error, match=r"the chat template (makes|gives) .*more than"):
            render(template, HELLO, {})
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


def test_within_the_limits_it_is_jinja2():
    template = (
        "{% macro shown(x) %}[{{ x }}]{% endmacro %}{% set ns = namespace(all=[]) %}"
        "{% for m in messages if m.role %}{{ loop.revindex ~ m.content ~ missing }}{{ m.content }}{{ missing }}"
        "{% set ns.all = ns.all + [m.role | upper] %}{{ shown(m.tool_calls) | indent(2, true) }}{% endfor %}"
        "{{ ns.all | map('lower') | join(', ') | replace('s', 'z') }}{{ '%3d' % 2**3 }}{{ '{:>4}'.format('-' * 2) }}"
        "{{ messages | selectattr('content') | list | length % 2 }}{% filter trim %} a {% endfilter %}"
    )
    assert render(template, HELLO, {}) == ImmutableSandboxedEnvironment().from_string(template).render(messages=HELLO)
