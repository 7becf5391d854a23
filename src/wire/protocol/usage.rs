//! Every protocol's and every vendor's way of counting tokens, read as one.

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::types::{Usage, Usd};

/// What a provider said a call used.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Billing {
    pub usage: Usage,
    /// Its own figure for the cost, which some give.
    pub cost: Option<Usd>,
    /// It came at a stream's start, and says nothing yet of the output.
    pub is_early: bool,
}

#[derive(Deserialize)]
struct Counts {
    prompt_tokens: Option<u32>,
    input_tokens: Option<u32>,
    completion_tokens: Option<u32>,
    output_tokens: Option<u32>,
    total_tokens: Option<u32>,
    prompt_tokens_details: Option<Details>,
    input_tokens_details: Option<Details>,
    completion_tokens_details: Option<Details>,
    output_tokens_details: Option<Details>,
    prompt_cache_hit_tokens: Option<u32>,
    cache_read_input_tokens: Option<u32>,
    cache_creation_input_tokens: Option<u32>,
    cost: Option<serde_json::Value>,
    cost_in_usd_ticks: Option<u64>,
}

#[derive(Default, Deserialize)]
struct Details {
    cached_tokens: Option<u32>,
    cache_write_tokens: Option<u32>,
    reasoning_tokens: Option<u32>,
    thinking_tokens: Option<u32>,
}

impl Billing {
    pub(crate) fn read(usage: Option<&RawValue>) -> Option<Self> {
        let counts: Counts = serde_json::from_str(usage?.get()).ok()?;
        counts.prompt_tokens.or(counts.input_tokens).or(counts.output_tokens).or(counts.total_tokens)?;
        let count = |tokens: Option<u32>| u64::from(tokens.unwrap_or(0));
        let of_input = counts.prompt_tokens_details.or(counts.input_tokens_details).unwrap_or_default();
        let of_output = counts.completion_tokens_details.or(counts.output_tokens_details).unwrap_or_default();
        // Anthropic's `input_tokens` leaves out what was cached. Everybody else's count includes it.
        let apart = count(counts.cache_read_input_tokens) + count(counts.cache_creation_input_tokens);
        let input = counts.prompt_tokens.map_or(count(counts.input_tokens) + apart, u64::from);
        // Some leave reasoning out of the output, and all have it in the total.
        let output = count(counts.completion_tokens.or(counts.output_tokens))
            .max(count(counts.total_tokens).saturating_sub(input));
        let usage = Usage {
            cached_tokens: count(
                of_input.cached_tokens.or(counts.prompt_cache_hit_tokens).or(counts.cache_read_input_tokens),
            ),
            cache_write_tokens: count(of_input.cache_write_tokens.or(counts.cache_creation_input_tokens)),
            reasoning_tokens: count(of_output.reasoning_tokens.or(of_output.thinking_tokens)),
            ..Usage::new(input, output)
        };
        let in_ticks = counts.cost_in_usd_ticks.map(|ticks| Usd::from_picodollars(u128::from(ticks) * 100));
        let in_dollars = counts.cost.and_then(|cost| cost.as_f64()).filter(|cost| (0.0..1e6).contains(cost));
        Some(Self { usage, cost: in_dollars.map(Usd::from_dollars).or(in_ticks), is_early: false })
    }

    /// A stream's counts are running totals, and a later one may leave out the prompt.
    pub(crate) fn after(mut self, earlier: Option<Self>) -> Self {
        if let Some(Self { usage: earlier, .. }) =
            earlier.filter(|earlier| earlier.usage.input_tokens > self.usage.input_tokens)
        {
            self.usage = Usage {
                output_tokens: self.usage.output_tokens,
                reasoning_tokens: self.usage.reasoning_tokens,
                ..earlier
            };
        }
        self
    }
}
