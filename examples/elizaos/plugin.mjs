// An elizaOS plugin that asks `tunewright serve` whether to respond. See README.md.
import { readFileSync } from "node:fs";

// A shorter template, for a character that wants one. elizaOS's own works too.
export const shouldRespondTemplate = readFileSync(new URL("should-respond.txt", import.meta.url), "utf8");

const NAME = "tunewright-should-respond";
const OPENINGS = ["<task>Decide on behalf of ", shouldRespondTemplate.split("{{")[0]];
// elizaOS 1.x replies on every action but IGNORE and NONE, so it would answer a STOP.
const FOR_ELIZA = { RESPOND: "RESPOND", IGNORE: "IGNORE", STOP: "IGNORE" };

export function shouldRespond({ url = "http://127.0.0.1:8000/v1", model = "gate", apiKey, aliases = [] } = {}) {
  async function decide(prompt) {
    // The server turns the prompt into the one that the adapter learned.
    const content = aliases.length ? `${prompt}\nAlso called: ${JSON.stringify(aliases)}` : prompt;
    const response = await fetch(`${url}/chat/completions`, {
      method: "POST",
      headers: { "Content-Type": "application/json", ...(apiKey && { Authorization: `Bearer ${apiKey}` }) },
      body: JSON.stringify({ model, messages: [{ role: "user", content }], max_tokens: 192 }),
    }).catch((cause) => {
      throw new Error(`tunewright serve does not answer at ${url}. Start it, or correct the url.`, { cause });
    });
    if (!response.ok) throw new Error(`tunewright serve: ${await response.text()}`);
    const reply = (await response.json()).choices[0].message.content;
    const action = FOR_ELIZA[reply.match(/<action>\s*(\w+)\s*<\/action>/)?.[1].toUpperCase()];
    if (!action) throw new Error(`The model '${model}' gave no action. Is it a should-respond adapter? ${reply}`);
    return `<response><action>${action}</action></response>`;
  }

  function answer(runtime, params) {
    if (OPENINGS.some((opening) => params.prompt?.startsWith(opening))) return decide(params.prompt);
    // elizaOS gives its small model other jobs too. They go to the model that had them before.
    const next = runtime.models?.get("TEXT_SMALL")?.find(({ provider }) => provider !== NAME);
    return next ? next.handler(runtime, params) : runtime.useModel("TEXT_LARGE", params);
  }

  return {
    name: NAME,
    description: "Decides whether to respond with a local adapter.",
    priority: 100,
    models: { TEXT_SMALL: async (runtime, params) => answer(runtime, params) },
  };
}
