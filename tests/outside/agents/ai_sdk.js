// An agent on Vercel's AI SDK, with its default settings.
import { readFile } from "node:fs/promises";

import { openai } from "@ai-sdk/openai";
import { generateText, stepCountIs, tool } from "ai";
import { z } from "zod";

const read_file = tool({
  inputSchema: z.object({ path: z.string() }),
  execute: ({ path }) => readFile(path, "utf8"),
});
const result = await generateText({
  model: openai("agent"),
  prompt: process.argv[2],
  tools: { read_file },
  stopWhen: stepCountIs(6),
});
console.log(result.text);
