"""Streams a chat answer through the gateway, with the official OpenAI client."""

import os

from openai import OpenAI

gateway = os.environ.get("TOKENMILL_URL", "http://127.0.0.1:8000")
client = OpenAI(base_url=f"{gateway}/v1", api_key=os.environ.get("TOKENMILL_API_KEY") or "unused")

stream = client.chat.completions.create(
    model="default",
    messages=[{"role": "user", "content": "What is the capital of France?"}],
    temperature=0,
    max_tokens=30,
    stream=True,
    stream_options={"include_usage": True},
)
for chunk in stream:
    if chunk.usage:
        print(f"\n({chunk.usage.prompt_tokens} tokens in, {chunk.usage.completion_tokens} out)")
    else:
        print(chunk.choices[0].delta.content or "", end="", flush=True)
