"""The ways in which models write tool calls. Most new families need only an entry here."""

from dataclasses import replace

from hearthd.runtime.output.syntaxes.base import Syntax
from hearthd.runtime.output.syntaxes.framed import Frame
from hearthd.runtime.output.syntaxes.gemma import Gemma4
from hearthd.runtime.output.syntaxes.harmony import Harmony
from hearthd.runtime.output.syntaxes.json_calls import JsonCalls, Llama3
from hearthd.runtime.output.syntaxes.mistral import Mistral, MistralList
from hearthd.runtime.output.syntaxes.pythonic import PythonicCalls
from hearthd.runtime.output.syntaxes.tagged import ArgumentTags, TaggedCalls

_OBJECT = Frame(before_name='{"name": "', after_name='", "arguments": ', after_arguments="}", separator=", ")
_HERMES = replace(
    _OBJECT, before_name='<tool_call>\n?{"name": "', after_arguments="}\n?</tool_call>", separator="\n"
)
_DEEPSEEK = Frame(
    opening="<｜tool▁calls▁begin｜>",
    before_name="<｜tool▁call▁begin｜>",
    after_name="<｜tool▁sep｜>",
    after_arguments="<｜tool▁call▁end｜>",
    closing="<｜tool▁calls▁end｜>",
)

_WITH_JSON = (
    JsonCalls("hermes", _HERMES, hint=r'<tool_call>(\\n|\s)*\{\\?"name'),
    Llama3(),
    MistralList(),
    JsonCalls(
        "granite-3",
        replace(_OBJECT, opening="<|tool_call|> ?[", closing="]"),
        hint=r"(?s)available_tools.*<\|tool_call\|>",
    ),
    JsonCalls(
        "phi-4",
        replace(_OBJECT, opening="<|tool_call|>[", closing="]<|/tool_call|>"),
        hint=r"(?s)<\|tool\|>.*<\|/tool\|>",
    ),
    JsonCalls(
        "deepseek-r1",
        replace(
            _DEEPSEEK,
            before_name="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
            after_name="\n```json\n",
            after_arguments="\n```\n?<｜tool▁call▁end｜>",
            separator="\n",
        ),
        hint="(?s)<｜tool▁sep｜>.*```json",
    ),
    JsonCalls("deepseek-v3", _DEEPSEEK),
    JsonCalls("nemotron-2", replace(_OBJECT, opening="<TOOLCALL>[", closing="]</TOOLCALL>")),
    JsonCalls("apriel", replace(_OBJECT, opening="<tool_calls>[", closing="]</tool_calls>")),
    JsonCalls(
        "minimax-m1", replace(_OBJECT, opening="<tool_calls>\n", separator="\n", closing="\n</tool_calls>")
    ),
    JsonCalls("gigachat", replace(_OBJECT, opening="<|function_call|>", separator=None)),
    JsonCalls(
        "apertus",
        replace(
            _OBJECT,
            opening="<|tools_prefix|>[",
            before_name='{"',
            after_name='": ',
            closing="]<|tools_suffix|>",
        ),
    ),
    JsonCalls(
        "cohere",
        Frame(
            opening="<|START_ACTION|>[\n    ",
            before_name='{"tool_call_id": "$ID", "tool_name": "',
            after_name='", "parameters": ',
            after_arguments="}",
            separator=",\n    ",
            closing="\n]<|END_ACTION|>",
        ),
    ),
    JsonCalls(
        "kimi-k2",
        Frame(
            opening="<|tool_calls_section_begin|>",
            before_name="<|tool_call_begin|>functions.",
            after_name=":$ID<|tool_call_argument_begin|>",
            after_arguments="<|tool_call_end|>",
            closing="<|tool_calls_section_end|>",
        ),
    ),
    JsonCalls(
        "solar",
        Frame(
            opening="<|tool_calls|>",
            before_name="<|tool_call:begin|>$ID<|tool_call:name|>",
            after_name="<|tool_call:args|>",
            after_arguments="<|tool_call:end|>",
        ),
    ),
    JsonCalls("functionary", Frame(before_name="<function=", after_name=">", after_arguments="</function>")),
)


def _function_in(tag: str) -> Frame:
    return Frame(
        before_name=f"<{tag}>\n<function=",
        after_name=">\n",
        after_arguments=f"</function>\n</{tag}>",
        separator="\n",
    )


def _keys_and_values(key: str, value: str) -> ArgumentTags:
    return ArgumentTags(
        before_key=f"<{key}>", after_key=f"</{key}>\n?<{value}>", after_value=f"</{value}>\n?"
    )


def _invocations(section: str, prefix: str = "") -> Frame:
    return Frame(
        opening=f"<{prefix}{section}>\n",
        before_name=f'<{prefix}invoke name="',
        after_name='">\n',
        after_arguments=f"\n?</{prefix}invoke>",
        separator="\n",
        closing=f"\n</{prefix}{section}>",
    )


_DSML = ArgumentTags(
    before_key='<｜DSML｜parameter name="',
    after_key='" string="true">',
    after_json_key='" string="false">',
    after_value="</｜DSML｜parameter>\n",
)

_WITH_TAGS = (
    TaggedCalls(
        "qwen-xml",
        _function_in("tool_call"),
        ArgumentTags(before_key="<parameter=", after_key=">\n", after_value="\n</parameter>\n"),
        reasoning_triggers=("<tool_call>\n<function",),
    ),
    TaggedCalls(
        "glm",
        Frame(before_name="<tool_call>", after_name="\n?", after_arguments="</tool_call>"),
        _keys_and_values("arg_key", "arg_value"),
    ),
    TaggedCalls("deepseek-v3.2", _invocations("function_calls", "｜DSML｜"), _DSML),
    TaggedCalls("deepseek-v4", _invocations("tool_calls", "｜DSML｜"), _DSML),
    TaggedCalls(
        "seed",
        _function_in("seed:tool_call"),
        ArgumentTags(before_key="<parameter=", after_key=">", after_value="</parameter>\n"),
    ),
    TaggedCalls(
        "minimax-m2",
        _invocations("minimax:tool_call"),
        ArgumentTags(before_key='<parameter name="', after_key='">', after_value="</parameter>\n"),
    ),
    TaggedCalls(
        "minicpm",
        Frame(before_name='<function name="', after_name='">', after_arguments="</function>", separator="\n"),
        ArgumentTags(before_key='<param name="', after_key='">', after_value="</param>", cdata=True),
    ),
    TaggedCalls(
        "k2-horizon",
        Frame(
            opening="<ifm|tool_calls>\n",
            before_name="<ifm|tool_call>",
            after_name="\n",
            after_arguments="</ifm|tool_call>",
            separator="\n",
            closing="\n</ifm|tool_calls>",
        ),
        _keys_and_values("ifm|arg_key", "ifm|arg_value"),
    ),
    TaggedCalls(
        "hunyuan",
        Frame(
            opening="<tool_calls:opensource>\n",
            before_name="<tool_call:opensource>",
            after_name="<tool_sep:opensource>\n",
            after_arguments="</tool_call:opensource>",
            separator="\n",
            closing="\n</tool_calls:opensource>",
        ),
        _keys_and_values("arg_key:opensource", "arg_value:opensource"),
    ),
)

_LFM = PythonicCalls(
    "lfm",
    Frame(
        opening="<|tool_call_start|>[",
        before_name="",
        after_name="(",
        after_arguments=")",
        separator=", ",
        closing="]<|tool_call_end|>",
    ),
    hint=r"List of tools: ",
)

NATIVE: tuple[Syntax, ...] = (*_WITH_JSON, *_WITH_TAGS, _LFM, Mistral(), Gemma4(), Harmony())
# For a template that knows no tools, or whose syntax is not above.
GENERIC = JsonCalls("generic", _HERMES)
