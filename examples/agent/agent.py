"""An agent written against OpenAI's client. It needs only a base URL and a key."""

import json
import re
from typing import Any

from openai import AsyncOpenAI, DefaultAsyncHttpxClient

# One connection pool for all episodes: making one takes milliseconds of the worker's event loop.
HTTP = DefaultAsyncHttpxClient(trust_env=False)
STOCK = {
    "type": "function",
    "function": {
        "name": "stock",
        "description": "How many of an item are in the warehouse.",
        "parameters": {
            "type": "object",
            "properties": {"item": {"type": "string"}},
            "required": ["item"],
        },
    },
}


async def run(episode: Any, row: dict, attempts: int) -> float:
    client = AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key, http_client=HTTP)
    messages = [{"role": "user", "content": row["prompt"]}]
    for _ in range(attempts):
        response = await client.chat.completions.create(
            model=episode.model, messages=messages, tools=[STOCK]
        )
        reply = response.choices[0].message
        if not reply.tool_calls:
            return float(re.findall(r"\d+", reply.content)[-1:] == [str(row["answer"])])
        messages.append(reply)
        for call in reply.tool_calls:
            item = str(json.loads(call.function.arguments).get("item"))
            count = row["warehouse"].get(item, "No such item.")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(count)})
    return 0.0
