//! What a model costs: by `[prices]`, or else by the table that the `genai-prices` crate maintains.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use genai_prices::{Calculator, PriceRequest, UsageKey};

use crate::{
    config::{Price, ProviderSettings, Settings},
    types::{Rates, Surcharges, Usage, Usd},
};

/// Some prices change with the hour.
const QUOTE_TTL: Duration = Duration::from_mins(5);
const MAX_QUOTES: usize = 1024;
/// No price tier begins below this many prompt tokens, so under it one set of rates serves every call.
const BELOW_TIERS: u64 = 16_000;

/// Anthropic's multipliers on all token prices. They are applied here, so that they hold for `[prices]` too.
const FAST_MODE_FACTOR: f64 = 2.0;
const US_ONLY_FACTOR: f64 = 1.1;

/// The way to price one model's calls.
#[derive(Clone, Debug)]
pub(crate) enum Tariff {
    Fixed(Rates),
    Listed(Rates, Arc<Listing>),
    Unknown,
}

impl Tariff {
    pub fn price(&self, usage: &Usage) -> Option<Usd> {
        self.price_with(usage, &Surcharges::default())
    }

    pub fn price_with(&self, usage: &Usage, surcharges: &Surcharges) -> Option<Usd> {
        let price = self.before_factors(usage, surcharges)?;
        let factor = match (surcharges.is_fast, surcharges.is_us_only) {
            (false, false) => return Some(price),
            (true, false) => FAST_MODE_FACTOR,
            (false, true) => US_ONLY_FACTOR,
            (true, true) => FAST_MODE_FACTOR * US_ONLY_FACTOR,
        };
        let tokens = self.before_factors(usage, &Surcharges { web_searches: 0, ..*surcharges })?;
        Some(price + Usd::from_dollars(tokens.as_dollars() * (factor - 1.0)))
    }

    fn before_factors(&self, usage: &Usage, surcharges: &Surcharges) -> Option<Usd> {
        match self {
            Self::Listed(rates, listing)
                if usage.input_tokens > BELOW_TIERS || *surcharges != Surcharges::default() =>
            {
                // The table refuses counts that contradict each other, and a call must not be free for that.
                listing.price(usage, surcharges).or(Some(rates.price(usage)))
            }
            Self::Listed(rates, _) => Some(rates.price(usage)),
            Self::Fixed(rates) => {
                // A write that is kept for an hour costs twice a prompt token.
                let extra = Rates { input: rates.input + rates.input - rates.cache_write, ..Rates::default() };
                Some(rates.price(usage) + extra.price(&Usage::new(surcharges.hour_cache_write_tokens.into(), 0)))
            }
            Self::Unknown => None,
        }
    }
}

/// A model's entry in a table.
#[derive(Debug)]
pub(crate) struct Listing {
    /// `None` for the built-in table.
    table: Option<Arc<Calculator>>,
    vendor: String,
    model: String,
}

impl Listing {
    /// The vendor is the one at the provider's URL. Behind an unknown URL it is whoever makes the model.
    fn find(table: Option<Arc<Calculator>>, provider: &ProviderSettings, model: &str) -> Option<Self> {
        let calculator = table.as_deref().unwrap_or_else(|| Calculator::bundled());
        let nothing = genai_prices::Usage::new();
        let url = format!("https://{}{}", provider.url.authority, provider.url.path);
        let found = match calculator.calculate(&PriceRequest::new(model, &nothing).with_provider_api_url(&url)) {
            Err(error) if error.kind() == genai_prices::ErrorKind::ProviderNotFound => {
                calculator.calculate(&PriceRequest::new(model, &nothing))
            }
            found => found,
        };
        Some(Self { vendor: found.ok()?.provider_id, model: model.into(), table })
    }

    fn price(&self, usage: &Usage, surcharges: &Surcharges) -> Option<Usd> {
        let cached = usage.cached_tokens.min(usage.input_tokens);
        let written = usage.cache_write_tokens.min(usage.input_tokens - cached);
        let mut counts = genai_prices::Usage::from([
            (UsageKey::INPUT_TOKENS, usage.input_tokens as f64),
            (UsageKey::CACHE_READ_TOKENS, cached as f64),
            (UsageKey::CACHE_WRITE_TOKENS, written as f64),
            (UsageKey::OUTPUT_TOKENS, usage.output_tokens as f64),
        ]);
        let extras = [
            (UsageKey::CACHE_WRITE_1H_TOKENS, written.min(surcharges.hour_cache_write_tokens.into())),
            (UsageKey::INPUT_AUDIO_TOKENS, surcharges.input_audio_tokens.into()),
            (UsageKey::OUTPUT_AUDIO_TOKENS, surcharges.output_audio_tokens.into()),
            (UsageKey::WEB_SEARCHES, surcharges.web_searches.into()),
            (UsageKey::STORAGE_SEARCHES, surcharges.file_searches.into()),
        ];
        for (key, count) in extras.into_iter().filter(|(_, count)| *count > 0) {
            counts.insert(key, count as f64);
        }
        let mut request = PriceRequest::new(&self.model, &counts).with_provider_id(&self.vendor);
        if let Some(tier) = surcharges.tier {
            request = request.with_price_context("service_tier", tier.as_str());
        }
        let price = self.table.as_deref().unwrap_or_else(|| Calculator::bundled()).calculate(&request).ok()?;
        Some(Usd::from_dollars(price.total_price))
    }

    /// The table does not show its rates, so they are read off the prices of single tokens.
    fn rates(&self) -> Option<Rates> {
        let price = |usage: Usage| self.price(&usage, &Surcharges::default());
        let call = price(Usage::default())?;
        let one_in = Usage::new(1, 0);
        let rate = |usage: Usage| Some(price(usage)? - call);
        let rates = Rates {
            call,
            input: rate(one_in)?,
            cached: rate(Usage { cached_tokens: 1, ..one_in })?,
            cache_write: rate(Usage { cache_write_tokens: 1, ..one_in })?,
            output: rate(Usage::new(0, 1))?,
        };
        // An entry without token prices must not pass for free.
        (rates != Rates::default() || self.model.ends_with(":free")).then_some(rates)
    }
}

/// One provider's tariffs, looked up once in a while.
#[derive(Debug)]
pub(crate) struct Prices {
    settings: Arc<Settings>,
    provider: Arc<ProviderSettings>,
    quotes: HashMap<Arc<str>, (Tariff, Instant)>,
}

impl Prices {
    pub fn new(settings: Arc<Settings>, provider: Arc<ProviderSettings>) -> Self {
        Self { settings, provider, quotes: HashMap::new() }
    }

    /// Loads the built-in table if this provider can need it. That takes tens of milliseconds, which no handler may.
    pub fn load_table(&mut self, now: Instant) {
        let unlisted = self.provider.models.takes_unlisted.then(|| Arc::from("gpt-4o"));
        for model in self.provider.clone().models.listed.iter().chain(&unlisted) {
            self.tariff(model, now);
        }
    }

    pub fn tariff(&mut self, model: &Arc<str>, now: Instant) -> Tariff {
        if let Some((tariff, _)) = self.quotes.get(model).filter(|(_, at)| now < *at + QUOTE_TTL) {
            return tariff.clone();
        }
        let listed = || {
            let listing = (!self.provider.preset.is_local)
                .then(|| Listing::find(self.settings.price_table.clone(), &self.provider, model))??;
            Some(Tariff::Listed(listing.rates()?, listing.into()))
        };
        let tariff = self.settings.config.prices.get(&**model).map(fixed).or_else(listed).unwrap_or(Tariff::Unknown);
        if self.quotes.len() >= MAX_QUOTES {
            self.quotes.clear();
        }
        self.quotes.insert(model.clone(), (tariff.clone(), now));
        tariff
    }
}

fn fixed(price: &Price) -> Tariff {
    let each = |per_million: f64| Usd::from_dollars(per_million / 1e6);
    Tariff::Fixed(Rates {
        call: Usd::ZERO,
        input: each(price.input),
        cached: each(price.cached_input.unwrap_or(price.input)),
        cache_write: each(price.cache_write.unwrap_or(price.input)),
        output: each(price.output),
    })
}
