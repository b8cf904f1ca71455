// `node ask.mjs API URL...` streams an answer from each router with the Vercel AI SDK.
// It prints a line of JSON for each, with the text or the error.

import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { streamText } from "ai";

const [api, ...urls] = process.argv.slice(2);

async function ask(url) {
  const options = { baseURL: `${url}/v1`, apiKey: "k" };
  const model = api === "messages" ? createAnthropic(options)("sim") : createOpenAI(options)[api]("sim");
  const result = streamText({ model, prompt: "hi", maxOutputTokens: 9, maxRetries: 0, onError() {} });
  let text = "";
  for await (const part of result.fullStream) {
    if (part.type === "error") throw part.error;
    if (part.type === "text-delta") text += part.text;
  }
  return text;
}

for (const url of urls) {
  const said = await ask(url).then(
    (text) => ({ text }),
    (error) => ({ error: `${error.name}: ${error.message ?? JSON.stringify(error)}` }),
  );
  console.log(JSON.stringify(said));
}
