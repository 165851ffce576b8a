"""The ways in which models write tool calls. To add one, write its class and list it here."""

from hearthd.runtime.output.syntaxes.gemma import Gemma4
from hearthd.runtime.output.syntaxes.harmony import Harmony
from hearthd.runtime.output.syntaxes.hermes import Generic, Hermes
from hearthd.runtime.output.syntaxes.llama import Llama3
from hearthd.runtime.output.syntaxes.mistral import Mistral, MistralList
from hearthd.runtime.output.syntaxes.qwen_xml import QwenXml

NATIVE = (Hermes(), QwenXml(), Llama3(), MistralList(), Mistral(), Gemma4(), Harmony())
GENERIC = Generic()
