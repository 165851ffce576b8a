"""OpenAI's routes for completions. Each is also served without /v1, for clients that leave it out."""

from sanic import Blueprint

from hearthd.api.openai.chat import apply_template, chat_completions
from hearthd.api.openai.completions import completions


def blueprint() -> Blueprint:
    routes = Blueprint("openai")
    for path, handler in (("/chat/completions", chat_completions), ("/completions", completions)):
        routes.add_route(handler, f"/v1{path}", ["POST"], ctx_work="answer")
        routes.add_route(handler, path, ["POST"], name=f"bare_{handler.__name__}", ctx_work="answer")
    routes.add_route(apply_template, "/apply-template", ["POST"], ctx_work="tokenizer")
    return routes
