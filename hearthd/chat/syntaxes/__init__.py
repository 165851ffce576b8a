"""The ways in which models write tool calls. To add one, write its class and list it here."""

from hearthd.chat.syntaxes.gemma import Gemma4
from hearthd.chat.syntaxes.harmony import Harmony
from hearthd.chat.syntaxes.hermes import Generic, Hermes
from hearthd.chat.syntaxes.llama import Llama3
from hearthd.chat.syntaxes.mistral import Mistral, MistralList
from hearthd.chat.syntaxes.qwen_xml import QwenXml

NATIVE = (Hermes(), QwenXml(), Llama3(), MistralList(), Mistral(), Gemma4(), Harmony())
GENERIC = Generic()
