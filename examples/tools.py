"""Lets the model call a function, and gives it the result. Uses the gateway and the OpenAI client."""

import os
from typing import Literal

from openai import OpenAI, pydantic_function_tool
from pydantic import BaseModel

FORECASTS = {"Bern": "rain, 12 degrees", "Lisbon": "sun, 24 degrees"}


class Weather(BaseModel):
    """Today's weather in a city."""

    city: Literal["Bern", "Lisbon"]


gateway = os.environ.get("TOKENMILL_URL", "http://127.0.0.1:8000")
client = OpenAI(base_url=f"{gateway}/v1", api_key=os.environ.get("TOKENMILL_API_KEY") or "unused")
messages = [{"role": "user", "content": "What is the weather in Lisbon?"}]
options = {"model": "default", "tools": [pydantic_function_tool(Weather)], "temperature": 0, "max_tokens": 60}

# A small model seldom chooses to call a tool, so it is made to. The arguments always fit the schema.
reply = client.chat.completions.parse(
    messages=messages, tool_choice="required", parallel_tool_calls=False, **options
).choices[0]
messages.append(reply.message)
for call in reply.message.tool_calls:
    forecast = FORECASTS[call.function.parsed_arguments.city]
    print(f"{call.function.parsed_arguments!r} -> {forecast}")
    messages.append({"role": "tool", "tool_call_id": call.id, "content": forecast})

answer = client.chat.completions.create(messages=messages, tool_choice="none", **options)
print(answer.choices[0].message.content)
