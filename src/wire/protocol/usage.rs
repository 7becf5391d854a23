//! Every protocol's and every vendor's way of counting tokens, read as one.

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::{
    types::{ServiceTier, Surcharges, Usage, Usd},
    wire::json::{
        Text,
        bounded::{Bounded, items},
    },
};

/// What a provider said a call used.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Billing {
    pub usage: Usage,
    /// Tokens that are billed and that `usage` leaves out: those of Anthropic's compaction and advisor.
    pub side_usage: Usage,
    pub surcharges: Surcharges,
    /// Its own figure for the cost, which some give.
    pub cost: Option<Usd>,
    /// It came at a stream's start, and says nothing yet of the output.
    pub is_early: bool,
}

#[derive(Deserialize)]
#[serde(bound = "'de: 'a")]
struct Counts<'a> {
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
    is_byok: Option<bool>,
    cost_details: Option<CostDetails>,
    cache_creation: Option<Details>,
    server_tool_use: Option<Details>,
    speed: Option<Text<'a>>,
    inference_geo: Option<Text<'a>>,
    iterations: Option<Bounded<Counts<'a>>>,
    /// Only an iteration has one.
    #[serde(rename = "type")]
    kind: Option<Text<'a>>,
}

#[derive(Deserialize)]
struct CostDetails {
    upstream_inference_cost: Option<f64>,
}

#[derive(Clone, Copy, Default, Deserialize)]
struct Details {
    audio_tokens: Option<u32>,
    ephemeral_1h_input_tokens: Option<u32>,
    web_search_requests: Option<u16>,
    cached_tokens: Option<u32>,
    cache_write_tokens: Option<u32>,
    reasoning_tokens: Option<u32>,
    thinking_tokens: Option<u32>,
}

fn is(text: &Option<Text>, word: &str) -> bool {
    text.as_ref().is_some_and(|text| text.0 == word)
}

impl Counts<'_> {
    fn of_input(&self) -> Details {
        self.prompt_tokens_details.or(self.input_tokens_details).unwrap_or_default()
    }

    fn of_output(&self) -> Details {
        self.completion_tokens_details.or(self.output_tokens_details).unwrap_or_default()
    }

    fn usage(&self) -> Usage {
        let count = |tokens: Option<u32>| u64::from(tokens.unwrap_or(0));
        // Anthropic's `input_tokens` leaves out what was cached. Everybody else's count includes it.
        let apart = count(self.cache_read_input_tokens) + count(self.cache_creation_input_tokens);
        let input = self.prompt_tokens.map_or(count(self.input_tokens) + apart, u64::from);
        // Some leave reasoning out of the output, and all have it in the total.
        let output =
            count(self.completion_tokens.or(self.output_tokens)).max(count(self.total_tokens).saturating_sub(input));
        Usage {
            cached_tokens: count(
                self.of_input().cached_tokens.or(self.prompt_cache_hit_tokens).or(self.cache_read_input_tokens),
            ),
            cache_write_tokens: count(self.of_input().cache_write_tokens.or(self.cache_creation_input_tokens)),
            reasoning_tokens: count(self.of_output().reasoning_tokens.or(self.of_output().thinking_tokens)),
            ..Usage::new(input, output)
        }
    }

    fn side_usage(&self) -> Usage {
        let mut sum = Usage::default();
        for iteration in items(&self.iterations) {
            if is(&iteration.kind, "compaction") || is(&iteration.kind, "advisor_message") {
                sum += iteration.usage();
            }
        }
        sum
    }

    fn surcharges(&self) -> Surcharges {
        Surcharges {
            hour_cache_write_tokens: self
                .cache_creation
                .and_then(|writes| writes.ephemeral_1h_input_tokens)
                .unwrap_or(0),
            input_audio_tokens: self.of_input().audio_tokens.unwrap_or(0),
            output_audio_tokens: self.of_output().audio_tokens.unwrap_or(0),
            web_searches: self.server_tool_use.and_then(|uses| uses.web_search_requests).unwrap_or(0),
            is_fast: is(&self.speed, "fast"),
            is_us_only: is(&self.inference_geo, "us"),
            ..Surcharges::default()
        }
    }

    fn cost(&self) -> Option<Usd> {
        let in_ticks = self.cost_in_usd_ticks.map(|ticks| Usd::from_picodollars(u128::from(ticks) * 100));
        let own = self.cost.as_ref().and_then(serde_json::Value::as_f64);
        // With a user's own key, OpenRouter's `cost` is only its fee, and the vendor bills the rest.
        let in_dollars = match self.is_byok {
            Some(true) => Some(own.unwrap_or(0.0) + self.cost_details.as_ref()?.upstream_inference_cost?),
            _ => own,
        };
        in_dollars.filter(|cost| (0.0..1e6).contains(cost)).map(Usd::from_dollars).or(in_ticks)
    }
}

impl Billing {
    pub(crate) fn of(usage: Usage) -> Self {
        Self { usage, ..Self::default() }
    }

    pub(crate) fn read(usage: Option<&RawValue>) -> Option<Self> {
        let counts: Counts = serde_json::from_str(usage?.get()).ok()?;
        counts.prompt_tokens.or(counts.input_tokens).or(counts.output_tokens).or(counts.total_tokens)?;
        Some(Self {
            usage: counts.usage(),
            side_usage: counts.side_usage(),
            surcharges: counts.surcharges(),
            cost: counts.cost(),
            is_early: false,
        })
    }

    /// Adds the `service_tier` that stands beside the usage.
    pub(crate) fn in_tier(mut self, tier: Option<&RawValue>) -> Self {
        let name = tier.and_then(|tier| tier.get().strip_circumfix('"', '"'));
        self.surcharges.tier = ServiceTier::ALL.into_iter().find(|tier| name == Some(tier.as_str()));
        self
    }

    /// A stream's counts are running totals, and a later one may leave out the prompt and the surcharges.
    pub(crate) fn after(mut self, earlier: Option<Self>) -> Self {
        let Some(earlier) = earlier else { return self };
        if earlier.usage.input_tokens > self.usage.input_tokens {
            let Usage { output_tokens, reasoning_tokens, .. } = self.usage;
            self.usage = Usage { output_tokens, reasoning_tokens, ..earlier.usage };
        }
        let surcharges = &mut self.surcharges;
        surcharges.hour_cache_write_tokens =
            surcharges.hour_cache_write_tokens.max(earlier.surcharges.hour_cache_write_tokens);
        surcharges.is_fast |= earlier.surcharges.is_fast;
        surcharges.is_us_only |= earlier.surcharges.is_us_only;
        self
    }
}
