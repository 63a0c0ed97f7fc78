"""A front end without a model, and small templates that each behave as some real ones do."""

from functools import cache
from unittest.mock import patch

from tokenizers import AddedToken

from engine.config import EngineConfig, ModelInfo
from engine.options import parse_options
from engine.prompts import parse_prompt
from engine.text.input_processor import InputProcessor
from engine.text.tokenizer import Tokenizer
from tests.models import EOS, byte_tokenizer

CONTEXT = 400
SPECIAL = ("<s>", "</s>", "<|go|>", "<|end|>", "<|observation|>")
MARKERS = ("<think>", "</think>", "<call>")
"""Added tokens that are not marked as special."""


def each_message(body, before=""):
    loop = "{% for m in messages %}" + body + "{% endfor %}"
    return before + loop + "{% if add_generation_prompt %}<|go|>assistant:{% endif %}"


def turn(content="m.content"):
    return "<|go|>{{ m.role }}:{{ " + content + " }}<|end|>"


def only(roles):
    return each_message("{% if m.role in " + repr(roles) + " %}" + turn() + "{% endif %}")


def with_calls(call):
    return each_message(turn() + "{% for c in m.tool_calls %}<call>" + call + "{% endfor %}")


PLAIN = each_message(turn())
DROPS_UNKNOWN_ROLES = only(["system", "user", "assistant"])
REFUSES_SYSTEM = each_message("{% if m.role == 'system' %}{{ raise_exception('no system') }}{% endif %}" + turn())
GATHERS_SYSTEM = each_message(
    "{% if m.role != 'system' %}" + turn() + "{% endif %}",
    before="{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join(' ') }}",
)
REMOVES_REASONING = each_message(
    "{% if m.role == 'assistant' %}" + turn("m.content.split('</think>')[-1]") + "{% else %}" + turn() + "{% endif %}"
)
LISTS_TOOLS = each_message(turn(), before="{% for t in tools or [] %}{{ t | tojson }}{% endfor %}{{ note }}")
LEGITIMATE = {
    "plain": PLAIN,
    "drops unknown roles": DROPS_UNKNOWN_ROLES,
    "gathers system messages": GATHERS_SYSTEM,
    "removes reasoning": REMOVES_REASONING,
    "trims": each_message(turn("m.content | trim")),
    "writes JSON": each_message(turn("m.content | tojson")),
    "writes ASCII JSON": each_message(turn("m.content | tojson(ensure_ascii=true)")),
    "shouts": each_message(turn("m.content | upper")),
    "tidies lines": each_message(turn("m.content.replace('\\r\\n', '\\n').replace('\\n\\n', '\\n')")),
    "removes a switch": each_message(turn("m.content.replace('/no_think', '')")),
    "skips empty messages": each_message("{% if m.content.strip() %}" + turn() + "{% endif %}"),
}


class FrontEnd:
    """Resolves prompts as an engine does."""

    def __init__(self, pretrained):
        with patch("engine.text.tokenizer.load_tokenizer", return_value=pretrained):
            self.tokenizer = Tokenizer(EngineConfig("model"))
        self.pretrained = pretrained
        model = ModelInfo("revision", len(pretrained), CONTEXT, frozenset({EOS}), parse_options({}))
        self.processor = InputProcessor(self.tokenizer, model)

    def resolve(self, prompt, **options):
        return self.processor.resolve(0, parse_prompt(prompt), parse_options(options))

    def text(self, prompt, **options):
        return self.resolve(prompt, **options).rendered_prompt

    def added_tokens(self, request):
        """The added tokens in a request's prompt, in order."""
        added = self.pretrained.added_tokens_decoder
        return [added[token].content for token in request.spec.prompt if token in added]


@cache
def front_end(template=PLAIN):
    pretrained = byte_tokenizer()
    pretrained.add_tokens([AddedToken(token, special=True, normalized=False) for token in SPECIAL])
    pretrained.add_tokens([*MARKERS, "<table>"])
    pretrained.chat_template = template
    return FrontEnd(pretrained)


def chat(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


def calling(*names, content=None, arguments='{"city": "Łódź"}'):
    calls = [{"type": "function", "function": {"name": name, "arguments": arguments}} for name in names]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def tool(name, description="Tells the time."):
    return {"type": "function", "function": {"name": name, "description": description}}
