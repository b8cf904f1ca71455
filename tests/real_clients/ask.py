"""`ask.py LIBRARY API URL...` streams an answer from each router, in the libraries' environment.

It prints a line of JSON for each, with the text or the error.
"""

import asyncio
import json
import sys

HI = [{"role": "user", "content": "hi"}]
# LangChain's own limit is 120 s.
CHUNK_SECONDS = 1.5


async def with_sdk(api, url):
    import anthropic
    import openai

    options = {"api_key": "k", "max_retries": 0}
    if api == "messages":
        client = anthropic.AsyncAnthropic(base_url=url, **options)
        async with client.messages.stream(model="sim", messages=HI, max_tokens=9) as events:
            return await events.get_final_text()
    client = openai.AsyncOpenAI(base_url=f"{url}/v1", **options)
    if api == "responses":
        async with client.responses.stream(model="sim", input="hi") as events:
            return (await events.get_final_response()).output_text
    async with client.chat.completions.stream(model="sim", messages=HI) as events:
        return "".join([event.delta async for event in events if event.type == "content.delta"])


async def with_langchain(api, url):
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI

    options = {"model": "sim", "api_key": "k", "max_retries": 0}
    if api == "messages":
        model = ChatAnthropic(base_url=url, max_tokens=9, **options)
    elif api == "responses":  # No event can be sent ahead of a response, so it must not time them.
        model = ChatOpenAI(
            base_url=f"{url}/v1", use_responses_api=True, stream_chunk_timeout=None, **options
        )
    else:
        model = ChatOpenAI(base_url=f"{url}/v1", stream_chunk_timeout=CHUNK_SECONDS, **options)
    return "".join([chunk.text async for chunk in model.astream("hi")])


async def with_litellm(api, url):
    import litellm

    litellm.suppress_debug_info = True
    # It asks for no stream on Responses unless it knows that the model can give one.
    litellm.register_model(
        {"sim": {"litellm_provider": "openai", "supports_native_streaming": True}}
    )
    model, base = {
        "chat": ("openai/sim", f"{url}/v1"),
        "responses": ("openai/responses/sim", f"{url}/v1"),
        "messages": ("anthropic/sim", url),
    }[api]
    chunks = await litellm.acompletion(
        model, HI, api_base=base, api_key="k", stream=True, max_tokens=16, max_retries=0
    )
    return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])


async def main(library, api, *urls):
    ask = {"sdk": with_sdk, "langchain": with_langchain, "litellm": with_litellm}[library]
    for url in urls:
        try:
            said = {"text": await ask(api, url)}
        except Exception as error:
            said = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(said))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
