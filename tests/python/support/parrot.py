"""Chat templates with each kind of tool call, and a parrot: a tiny model that says fixed things."""

import json
import re

import torch
import transformers
from flambeau.llm._text import Text
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

ARGUMENTS = "call.function.arguments"


def _template(turn, prompt=""):
    """`turn` is the assistant's, in which `m` is the message."""
    return (
        "{% if tools %}<|user|>{{ tools | tojson }}<|end|>{% endif %}{% for m in messages %}"
        "{% if m.role != 'assistant' %}<|user|>{{ m.content }}<|end|>"
        "{% else %}<|bot|>" + turn + "{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|bot|>" + prompt + "{% endif %}"
    )


def _each_call(text, separator=""):
    text = text.replace("NAME", "{{ call.function.name }}").replace("ID", "{{ call.id }}")
    text = text.replace("JSON", "{{ " + ARGUMENTS + " | tojson }}")
    return (
        "{% for call in m.tool_calls or [] %}{{ '' if loop.first else '" + separator + "' }}"
        + text + "{% endfor %}"
    )  # fmt: skip


def _thinking(before, after):
    return (
        "{% if m.reasoning_content %}"
        + before
        + "{{ m.reasoning_content }}"
        + after
        + "{% endif %}"
    )


_THINK = _thinking("<think>\n", "\n</think>\n\n")
_TAGS = (
    "{% for k, x in " + ARGUMENTS + ".items() %}<parameter={{ k }}>\n"
    "{{ x if x is string else x | tojson }}\n</parameter>\n{% endfor %}"
)
_QUOTED = (
    "{% macro show(x) %}{% if x is string %}<|q|>{{ x }}<|q|>{% elif x is mapping %}{{ '{' }}"
    "{% for k, y in x | dictsort %}{{ ',' * (not loop.first) }}{{ k }}:{{ show(y) }}{% endfor %}}"
    "{% elif x is sequence %}[{% for y in x %}"
    "{{ ',' * (not loop.first) }}{{ show(y) }}{% endfor %}]"
    "{% else %}{{ x | tojson }}{% endif %}{% endmacro %}"
)
_KEYWORDS = (
    "{% for k, x in "
    + ARGUMENTS
    + ".items() %}{{ ', ' * (not loop.first) }}{{ k }}={{ x | tojson }}"
    "{% endfor %}"
)
_SAY = "{{ m.content }}"


def _within(before, calls, after):
    return "{% if m.tool_calls %}" + before + calls + after + "{% endif %}"


TEMPLATES = {
    # As in Qwen 3 and Granite.
    "json": _template(
        _THINK
        + _SAY
        + _each_call('<call>\n{"name": "NAME", "arguments": JSON}\n</call>', "\n")
        + "<|end|>"
    ),
    # As in Qwen 3.5, whose prompt opens the reasoning.
    "tags": _template(
        _THINK
        + _SAY
        + _each_call(f"<call>\n<function=NAME>\n{_TAGS}</function>\n</call>", "\n")
        + "<|end|>",
        "<think>\n",
    ),
    # The older and the newer of Mistral's.
    "list": _template(
        _SAY
        + _within(
            "[CALLS][", _each_call('{"name": "NAME", "arguments": JSON, "id": "ID"}', ", "), "]"
        )
        + "<|end|>"
    ),
    "named": _template(_SAY + _each_call("[CALLS]NAME[ARGS]JSON") + "<|end|>"),
    # As in Llama 3, with no mark at all.
    "bare": _template(
        "{% if (m.tool_calls or [])[1:] %}{{ raise_exception('one call at most') }}{% endif %}"
        + _SAY
        + _each_call('{"name": "NAME", "parameters": JSON}')
        + "<|end|>"
    ),
    # As in Gemma 4, which keeps reasoning only before a call.
    "quoted": _QUOTED
    + _template(
        _within("", _thinking("<|mind>thought\n", "\n<mind|>"), "")
        + _SAY
        + _each_call("<|use>call:NAME{{ show(" + ARGUMENTS + ") }}<use|>")
        + "{{ '<|wait|>' if m.tool_calls else '<|end|>' }}"
    ),
    # As in gpt-oss.
    "channels": _template(
        _thinking("<|channel|>analysis<|text|>", "<|next|><|bot|>")
        + "{% if m.tool_calls %}{% set call = m.tool_calls[0] %}"
        " to=functions.{{ call.function.name }}"
        "<|channel|>commentary json<|text|>{{ " + ARGUMENTS + " | tojson }}<|wait|>"
        "{% else %}<|channel|>final<|text|>" + _SAY + "<|end|>{% endif %}"
    ),
    # As in LFM2.
    "python": _template(
        _SAY + _within("<call>[", _each_call(f"NAME({_KEYWORDS})", ", "), "]</call>") + "<|end|>"
    ),
}
_CONTROL = re.compile(r"<\|\w+\|?>|<\w+\|>|</?(?:think|call)>|\[[A-Z]+\]")


def tokenizer_for(template, words=(), has_tokens=True, **settings):
    """Its tokens are bytes, `words` and, if it `has_tokens`, the template's marks."""
    level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    spelled = [level.pre_tokenize_str(x)[0][0] for x in words if not _CONTROL.fullmatch(x)]
    names = dict.fromkeys(sorted(level.alphabet()) + spelled)
    inner = Tokenizer(models.BPE({x: i for i, x in enumerate(names)}, []))
    inner.pre_tokenizer, inner.decoder = level, decoders.ByteLevel()
    marks = sorted(set(_CONTROL.findall(template + "".join(words)))) if has_tokens else []
    inner.add_tokens([AddedToken(x, normalized=False, special="|" in x) for x in marks])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, chat_template=template, eos_token="<|end|>", **settings
    )


def text_for(tokenizer, response_template=None):
    settings = {"templates": {"default": tokenizer.chat_template}, "variables": {}}
    settings["response_template"] = response_template
    return Text(tokenizer.backend_tokenizer.to_str().encode(), json.dumps(settings).encode())


CALL = '\n{"name": "weather", "arguments": {"city": "Paris"}}\n'
# After a prompt that ends with the first text, it says the other tokens.
SCRIPTS = {
    "Hello": ["Hi", " there."],
    "Think.": ["<think>", "\nHmm.", "</think>", "\n\nFour."],
    "Paris?": ["Let me see.\n", "<call>", CALL, "</call>"],
    "sunny": ["It is", " sunny."],
    "Markup": ["<img src=x onerror=alert(1)>"],
}


@torch.no_grad()
def save_parrot(folder):
    """Its layer does nothing, so each token follows from the last alone."""
    words = [word for script in SCRIPTS.values() for word in script]
    tokenizer = tokenizer_for(TEMPLATES["json"], words)
    # A cue is one token, with the template's end of the prompt.
    cues = [f"{cue}<|end|><|bot|>" for cue in SCRIPTS]
    tokenizer.add_tokens([AddedToken(x, normalized=False) for x in cues])
    tokenizer.save_pretrained(folder)
    size, end = len(tokenizer), tokenizer.eos_token_id
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=size, num_hidden_layers=1, eos_token_id=end, **sizes)
    )
    for weight in model.parameters():
        weight.fill_(weight.ndim == 1)
    ids = {tokenizer.decode([i]): i for i in range(size)}
    chains = [
        [ids[x] for x in (cue, *own)] for cue, own in zip(cues, SCRIPTS.values(), strict=True)
    ]
    steps = [pair for x in chains for pair in zip(x, [*x[1:], end], strict=True)]
    embeddings, head = model.model.embed_tokens.weight, model.lm_head.weight
    embeddings[:, 0], head[end, 0] = 1, 9  # Any other token is followed by the end.
    for axis, (token, following) in enumerate(steps, 1):
        embeddings[token], head[following, axis] = torch.eye(32)[axis], 9
    model.save_pretrained(folder)
