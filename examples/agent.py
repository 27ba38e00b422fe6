"""A model calls a tool, and uses its result. First: flambeau serve ibm-granite/granite-4.0-350m"""

import json

import openai

client = openai.OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="unused")
schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
tool = {"name": "weather", "description": "The weather in a city.", "parameters": schema}
options = {"model": "granite-4.0-350m", "tools": [{"type": "function", "function": tool}]}


def weather(city):
    return f"It is sunny in {city}, and 24 degrees."


chat = [{"role": "user", "content": "What is the weather in Paris?"}]
for _ in range(5):
    reply = client.chat.completions.create(messages=chat, temperature=0, **options)
    chat.append(message := reply.choices[0].message)
    if not message.tool_calls:
        break
    for call in message.tool_calls:
        result = weather(**json.loads(call.function.arguments))
        chat.append({"role": "tool", "tool_call_id": call.id, "content": result})
print(message.content)
