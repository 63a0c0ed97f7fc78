"""Tiny random models, and transformers as the oracle."""

from functools import partial
from queue import SimpleQueue

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from engine.options import parse_options
from engine.prompts import parse_prompt
from engine.results import Delta, Snapshot
from fleet.protocol.jobs import load_snapshot
from fleet.protocol.json_text import to_json

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "distilbert/distilgpt2"
BOS, EOS, VOCAB = 0, 1, 258
TEMPLATE = (
    "{{ bos_token }}{{ greeting }}{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for m in messages %}{% for call in m.tool_calls %}{{ call.function.arguments.city }}{% endfor %}"
    "{% if m.role == 'robot' %}{{ raise_exception('no robots') }}{% endif %}"
    "{{ m.role }}: {{ m.content }}\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 32768,
    "initializer_range": 0.2,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}


def byte_tokenizer():
    """A token for each byte, so that random output is full of split and invalid characters. It adds BOS."""
    vocab = {token: i for i, token in enumerate(["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def save_tiny(folder, kind="llama", **changes):
    torch.manual_seed(0)
    shape = {name: value for name, value in (SHAPE | changes).items() if value is not ...}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **shape))
    for parameter in model.parameters():
        if parameter.ndim == 1:  # Norms and biases begin as ones and zeros, which would hide a mistake.
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


class Oracle:
    def __init__(self, name):
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
        self._known = {}

    def check(self, prompt, tokens, max_tokens, **options):
        """Greedy tokens equal `generate`'s, unless they part where its two best logits are within 1e-3."""
        key = (tuple(prompt), max_tokens, repr(options))
        if key not in self._known:
            ids = torch.tensor([prompt])
            self._known[key] = self.model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=max_tokens,
                do_sample=False,
                output_scores=True,
                return_dict_in_generate=True,
                **options,
            )
        output = self._known[key]
        expected = output.sequences[0, len(prompt) :].tolist()
        for wanted, found, logits in zip(expected, tokens, output.scores, strict=False):
            if wanted != found:
                assert logits[0, wanted] - logits[0, found] < 1e-3, (expected, tokens)
                return
        assert list(tokens) == expected

    @torch.inference_mode()
    def logits(self, tokens):
        return self.model(torch.tensor([tokens])).logits[0]

    def beams(self, prompt, **options):
        ids = torch.tensor([prompt])
        rows = self.model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=-1, **options).tolist()
        return [tuple(token for token in row[len(prompt) :] if token != -1) for row in rows]


def handed_back(engine, prompt, options, so_far=None):
    """The result of a job that goes on from the tokens `so_far`, or else is suspended after its first text."""
    events, snapshot = SimpleQueue(), so_far and Snapshot(engine.info.revision, (so_far,), 0, 0, 0)
    start = partial(engine.start, parse_prompt(prompt), parse_options(options), events.put)
    if not snapshot:
        job_id = start()
        while isinstance(event := events.get(), Delta):
            engine.suspend(job_id)
        snapshot = load_snapshot(to_json(event.snapshot))
    start(snapshot)
    return next(event for event in iter(events.get, None) if not isinstance(event, Delta))
