//! A tool loop with reasoning, as an agent of each protocol sends it. One provider begins it, and another carries it on.

use actix::Addr;
use serde_json::{Value, json};

use super::Trial;
use crate::{Complete, Error, Reply, Router, StreamEvent, ToolCall, types::Api};

pub(super) const CALLERS: [(&str, Api); 3] =
    [("Chat", Api::Chat), ("Messages", Api::Messages), ("Responses", Api::Responses)];
const QUESTION: &str = "Call the tool `now`, and then tell me the time in three words.";
/// Above the least that Anthropic allows for thinking.
const OUTPUT_CAP: u32 = 2048;

pub(super) struct ToolLoop {
    api: Api,
    /// Messages, or the items of Responses.
    turns: Vec<Value>,
}

impl ToolLoop {
    /// Has `first` call the tool, and adds the result. If it makes no call, one in another vendor's style stands in.
    pub async fn begin(api: Api, router: &Addr<Router>, first: &Trial) -> Self {
        let mut begun = Self { api, turns: vec![json!({"role": "user", "content": QUESTION})] };
        match router.send(begun.request(first)).await {
            Ok(Ok(reply)) if !reply.tool_calls().is_empty() => {
                begun.add_reply(&reply);
                begun.add_results(reply.tool_calls());
            }
            _ => {
                let call = ToolCall { id: "toolu_1".into(), name: "now".into(), arguments: "{}".into() };
                begun.add_call(&call);
                begun.add_results(&[call]);
            }
        }
        begun
    }

    /// Streams the next turn from `trial`'s target.
    pub async fn carry_on(&self, router: &Addr<Router>, trial: &Trial) -> Result<String, Error> {
        let mut stream = router.send(self.request(trial).stream()).await??;
        let mut is_repaired = false;
        while let Some(event) = stream.next().await {
            if let StreamEvent::Finish(reply) = event? {
                is_repaired = reply.attempts().len() > 1;
            }
        }
        Ok(if is_repaired { "yes, repaired" } else { "yes" }.into())
    }

    fn request(&self, trial: &Trial) -> Complete {
        let schema = json!({"type": "object", "properties": {}});
        let function = json!({"name": "now", "description": "The time", "parameters": schema});
        let body = match self.api {
            Api::Messages => json!({
                "model": trial.route, "messages": self.turns, "max_tokens": OUTPUT_CAP,
                "tools": [{"name": "now", "description": "The time", "input_schema": schema}],
                "thinking": {"type": "adaptive"}, "output_config": {"effort": "low"},
            }),
            Api::Responses => json!({
                "model": trial.route, "input": self.turns, "max_output_tokens": OUTPUT_CAP,
                "tools": [{"type": "function", "name": "now", "description": "The time", "parameters": schema}],
                "reasoning": {"effort": "low"}, "store": false, "include": ["reasoning.encrypted_content"],
            }),
            Api::Chat | Api::Embeddings => json!({
                "model": trial.route, "messages": self.turns, "max_tokens": OUTPUT_CAP,
                "tools": [{"type": "function", "function": function}], "reasoning_effort": "low",
            }),
        };
        trial.aim(Complete::from_json(body.to_string()).with_api(self.api))
    }

    /// Adds the reply as it came, with whatever only its provider can read.
    fn add_reply(&mut self, reply: &Reply) {
        let body: Value = serde_json::from_slice(reply.bytes()).unwrap_or_default();
        match self.api {
            Api::Messages => self.turns.push(json!({"role": "assistant", "content": body["content"]})),
            Api::Responses => self.turns.extend(body["output"].as_array().into_iter().flatten().cloned()),
            Api::Chat | Api::Embeddings => self.turns.push(body["choices"][0]["message"].clone()),
        }
    }

    fn add_call(&mut self, ToolCall { id, name, arguments }: &ToolCall) {
        self.turns.push(match self.api {
            Api::Messages => {
                json!({"role": "assistant", "content": [{"type": "tool_use", "id": id, "name": name, "input": {}}]})
            }
            Api::Responses => json!({"type": "function_call", "call_id": id, "name": name, "arguments": arguments}),
            Api::Chat | Api::Embeddings => {
                let call = json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
                json!({"role": "assistant", "content": null, "tool_calls": [call]})
            }
        });
    }

    fn add_results(&mut self, calls: &[ToolCall]) {
        let results = calls.iter().map(|call| match self.api {
            Api::Messages => json!({"type": "tool_result", "tool_use_id": call.id, "content": "noon"}),
            Api::Responses => json!({"type": "function_call_output", "call_id": call.id, "output": "noon"}),
            Api::Chat | Api::Embeddings => json!({"role": "tool", "tool_call_id": call.id, "content": "noon"}),
        });
        let results: Vec<_> = results.collect();
        if self.api == Api::Messages {
            self.turns.push(json!({"role": "user", "content": results}));
        } else {
            self.turns.extend(results);
        }
    }
}
