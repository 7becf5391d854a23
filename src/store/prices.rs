//! What a model costs: by `[prices]`, or else by the table that the `genai-prices` crate maintains.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use genai_prices::{PriceRequest, UsageKey};

use crate::{
    config::{Price, ProviderSettings, Settings},
    types::{Rates, Usage, Usd},
};

/// Some prices change with the hour.
const QUOTE_TTL: Duration = Duration::from_mins(5);
const MAX_QUOTES: usize = 1024;
/// No price tier begins below this many prompt tokens, so under it one set of rates serves every call.
const BELOW_TIERS: u64 = 16_000;

/// The way to price one model's calls.
#[derive(Clone, Debug)]
pub(crate) enum Tariff {
    Fixed(Rates),
    Listed(Rates, Arc<Listing>),
    Unknown,
}

impl Tariff {
    pub fn price(&self, usage: &Usage) -> Option<Usd> {
        match self {
            Self::Listed(_, listing) if usage.input_tokens > BELOW_TIERS => listing.price(usage),
            Self::Fixed(rates) | Self::Listed(rates, _) => Some(rates.price(usage)),
            Self::Unknown => None,
        }
    }
}

/// A model's entry in the table.
#[derive(Debug)]
pub(crate) struct Listing {
    vendor: String,
    model: String,
}

impl Listing {
    /// The vendor is the one at the provider's URL. Behind an unknown URL it is whoever makes the model.
    fn find(provider: &ProviderSettings, model: &str) -> Option<Self> {
        let nothing = genai_prices::Usage::new();
        let url = format!("https://{}{}", provider.url.authority, provider.url.path);
        let found = match genai_prices::calculate(&PriceRequest::new(model, &nothing).with_provider_api_url(&url)) {
            Err(error) if error.kind() == genai_prices::ErrorKind::ProviderNotFound => {
                genai_prices::calculate(&PriceRequest::new(model, &nothing))
            }
            found => found,
        };
        found.ok().map(|found| Self { vendor: found.provider_id, model: model.into() })
    }

    fn price(&self, usage: &Usage) -> Option<Usd> {
        let cached = usage.cached_tokens.min(usage.input_tokens);
        let counts = genai_prices::Usage::from([
            (UsageKey::INPUT_TOKENS, usage.input_tokens as f64),
            (UsageKey::CACHE_READ_TOKENS, cached as f64),
            (UsageKey::CACHE_WRITE_TOKENS, usage.cache_write_tokens.min(usage.input_tokens - cached) as f64),
            (UsageKey::OUTPUT_TOKENS, usage.output_tokens as f64),
        ]);
        let price = genai_prices::calculate(&PriceRequest::new(&self.model, &counts).with_provider_id(&self.vendor));
        price.ok().map(|price| Usd::from_dollars(price.total_price))
    }

    /// The table does not show its rates, so they are read off the prices of single tokens.
    fn rates(&self) -> Option<Rates> {
        let call = self.price(&Usage::default())?;
        let one_in = Usage::new(1, 0);
        let rate = |usage: Usage| Some(self.price(&usage)? - call);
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
        let unlisted = self.provider.models.is_empty().then(|| Arc::from("gpt-4o"));
        for model in self.provider.clone().models.values().chain(&unlisted) {
            self.tariff(model, now);
        }
    }

    pub fn tariff(&mut self, model: &Arc<str>, now: Instant) -> Tariff {
        if let Some((tariff, _)) = self.quotes.get(model).filter(|(_, at)| now < *at + QUOTE_TTL) {
            return tariff.clone();
        }
        let listed = || {
            let listing = (!self.provider.preset.is_local).then(|| Listing::find(&self.provider, model))??;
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
