// Plays chats to a real elizaOS agent that has the plugin, and prints whether it spoke after each.
// Usage: node replay.mjs CHATS.jsonl [URL] [MODEL]. A chat is {"agent", "aliases"?, "history", "room"?}.
import { randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";
import { shouldRespond } from "./plugin.mjs";

process.env.LOG_LEVEL ??= "fatal"; // read on import
const { AgentRuntime, stringToUuid } = await import("@elizaos/core");
const { bootstrapPlugin } = await import("@elizaos/plugin-bootstrap");
const { createDatabaseAdapter, plugin: sqlPlugin } = await import("@elizaos/plugin-sql");

const [file, url, model] = process.argv.slice(2);

// It stands in for the hosted model that writes the agent's replies, so that no key is needed.
const writer = {
  name: "writer",
  description: "Always says the same.",
  models: {
    TEXT_LARGE: async () => "<response><thought>Yes.</thought><actions>REPLY</actions><text>Here!</text></response>",
  },
};

async function startAgent({ agent, aliases = [] }) {
  const agentId = stringToUuid(JSON.stringify([agent, aliases]));
  const adapter = createDatabaseAdapter({ dataDir: "memory://" }, agentId);
  await adapter.init();
  await adapter.runPluginMigrations([{ name: sqlPlugin.name, schema: sqlPlugin.schema }]);
  // Only the providers are needed: they write the prompt. The services and evaluators would call models.
  const providers = { name: "providers", description: "elizaOS's own.", providers: bootstrapPlugin.providers };
  const plugins = [providers, writer, shouldRespond({ url, model, aliases })];
  const runtime = new AgentRuntime({ agentId, adapter, plugins, character: { name: agent, bio: ["A helper."] } });
  await runtime.initialize({ skipMigrations: true });
  return runtime;
}

async function speaksAfter(runtime, { agent, history, room = "GROUP" }) {
  const roomId = randomUUID();
  const messages = [];
  for (const [index, { speaker, text }] of history.entries()) {
    const entityId = speaker === agent ? runtime.agentId : stringToUuid(`${roomId} ${speaker}`);
    const names = { name: speaker, userName: speaker };
    await runtime.ensureConnection({ entityId, roomId, worldId: roomId, ...names, source: "replay", type: room });
    const createdAt = Date.now() - 40_000 * (history.length - index);
    const content = { text, source: "replay", channelType: room };
    messages.push({ id: randomUUID(), entityId, agentId: runtime.agentId, roomId, content, createdAt });
  }
  const last = messages.pop();
  for (const message of messages) await runtime.createMemory(message, "messages");
  let spoke = false;
  await runtime.messageService.handleMessage(runtime, last, async ({ text }) => {
    spoke ||= Boolean(text);
    return [];
  });
  return spoke;
}

const agents = new Map();
for (const line of readFileSync(file, "utf8").split("\n").filter((text) => text.trim())) {
  const chat = JSON.parse(line);
  const key = JSON.stringify([chat.agent, chat.aliases]);
  if (!agents.has(key)) agents.set(key, await startAgent(chat));
  console.log(JSON.stringify({ last: chat.history.at(-1).text, spoke: await speaksAfter(agents.get(key), chat) }));
}
process.exit(0); // the database keeps the process alive
