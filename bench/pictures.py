"""Workloads with a picture, on SmolVLM-256M. Every server gets the same files and picture budget."""

import base64
import io
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from bench.client import Unmeasured
from bench.workloads import Figure, Trial, Workload, pause_during

_PHOTO = 4000, 3000


def word_picture(word: str, size: tuple[int, int]) -> Image.Image:
    image = Image.new("RGB", size, "white")
    font = ImageFont.load_default(size[0] // 6)
    ImageDraw.Draw(image).text((size[0] // 2, size[1] // 2), word, "black", font, "mm")
    return image


def question(word: str) -> list[dict[str, Any]]:
    word_picture(word, _PHOTO).save(jpeg := io.BytesIO(), "JPEG")
    url = "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()
    parts = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "What word is written?"},
    ]
    return [{"role": "user", "content": parts}]


async def first_picture(trial: Trial) -> Figure:
    answer = await trial.client.ask(question("GARDEN"), 8)
    if "garden" not in answer.text.lower():
        raise Unmeasured("the answer was not the word in the picture")
    trial.cold_prompt_sent = True
    return answer.wait, [answer]


async def picture_after_restart(trial: Trial) -> Figure:
    if not trial.cold_prompt_sent:
        await first_picture(trial)
    trial.own_server().restart()
    await trial.warm_up()
    return await first_picture(trial)


PICTURES = {
    "picture": Workload("SmolVLM, a first 12-megapixel picture: first token", "s", first_picture),
    "picture-pause": Workload(
        "SmolVLM, a running stream during a picture: longest pause",
        "s",
        lambda trial: pause_during(trial, question("WINDOW"), 6000),
    ),
    "picture-restart": Workload(
        "SmolVLM, that picture after a restart: first token", "s", picture_after_restart
    ),
}
