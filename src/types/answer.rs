//! The parts of a model's answer.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// Why the model stopped.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FinishReason {
    /// It had no more to say, or met a stop sequence.
    Stop,
    /// It reached the output cap or the end of its context.
    Length,
    /// It waits for the results of its tool calls.
    ToolCalls,
    /// It refused, or the provider's filter stopped it.
    ContentFilter,
    /// A reason of the provider's own.
    Other(String),
}

/// A function that the model wants the application to run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ToolCall {
    /// Names this call in the turn that carries its result.
    pub id: String,
    /// The function's name.
    pub name: String,
    /// The arguments, as the JSON text that the model wrote.
    pub arguments: String,
}

impl ToolCall {
    /// The arguments as a `T`. Models make mistakes, so give an error back to the model as the tool's result.
    ///
    /// This does not look at the tool's name, so check that first.
    pub fn parse<T: DeserializeOwned>(&self) -> serde_json::Result<T> {
        match self.arguments.trim() {
            // A tool without arguments may be a unit struct.
            "" | "{}" => serde_json::from_str("null").or_else(|_| serde_json::from_str("{}")),
            arguments => serde_json::from_str(arguments),
        }
    }
}

/// Tokens used, counted the same way whoever answered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Usage {
    /// The whole prompt, cached or not.
    pub input_tokens: u64,
    /// The part of the prompt that was read from the provider's cache.
    pub cached_tokens: u64,
    /// The part of the prompt that was written to the provider's cache.
    pub cache_write_tokens: u64,
    /// The whole answer, reasoning included.
    pub output_tokens: u64,
    /// The part of the answer that was reasoning.
    pub reasoning_tokens: u64,
}

impl Usage {
    /// A usage without cached or reasoning tokens.
    pub fn new(input_tokens: u64, output_tokens: u64) -> Self {
        Self { input_tokens, output_tokens, ..Self::default() }
    }

    /// Prompt and answer together.
    pub fn total_tokens(&self) -> u64 {
        self.input_tokens.saturating_add(self.output_tokens)
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.input_tokens = self.input_tokens.saturating_add(other.input_tokens);
        self.cached_tokens = self.cached_tokens.saturating_add(other.cached_tokens);
        self.cache_write_tokens = self.cache_write_tokens.saturating_add(other.cache_write_tokens);
        self.output_tokens = self.output_tokens.saturating_add(other.output_tokens);
        self.reasoning_tokens = self.reasoning_tokens.saturating_add(other.reasoning_tokens);
    }
}

/// Why an answer came from the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cached {
    /// It is within `fresh_for`, or was shared with an identical request in flight.
    Fresh,
    /// It is within `stale_for`, and stands in for a wait or an error.
    Stale,
}
