"""A person's own settings for the page's chats. They follow the person to every device."""

from pydantic import BaseModel, ConfigDict, Field


class Preferences(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    system: str = Field("", max_length=100_000)
    temperature: float | None = Field(None, ge=0, le=100)
    length: int | None = Field(None, ge=1, le=1 << 24)
    language: str = Field("", pattern="^[a-z]{0,3}$")  # The one that they speak. Empty is any.
    model: str = Field("", max_length=200)  # For new chats.
