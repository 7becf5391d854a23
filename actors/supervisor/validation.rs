//! Everything about a start or a reload that can fail or block. It runs before any actor sees the settings.

use std::sync::Arc;

use crate::{
    actors::now,
    cluster::Cluster,
    config::{Config, ConfigError, ProviderSettings, Settings},
    store::{Ledger, Prices, Tariff},
    upstream::{Connector, RootCertificates},
};

/// Checked settings, with their certificates and prices loaded.
pub(crate) struct ValidatedConfig {
    pub(super) settings: Arc<Settings>,
    pub(super) connectors: Vec<Connector>,
    pub(super) webhook: Option<Connector>,
}

impl ValidatedConfig {
    pub fn new(config: Config) -> Result<Self, ConfigError> {
        let settings = Arc::new(Settings::new(config)?);
        let roots = RootCertificates::default();
        let prepare = |(index, provider): (usize, &Arc<ProviderSettings>)| {
            load_prices(&settings, index)?;
            Connector::new(provider.clone(), &roots)
        };
        let connectors = settings.providers.iter().enumerate().map(prepare).collect::<Result<_, _>>();
        let webhook =
            settings.webhook.as_ref().map(|webhook| Connector::new(webhook.host.clone(), &roots)).transpose()?;
        Ok(Self { connectors: connectors.map_err(|error| settings.config.locate(error))?, webhook, settings })
    }

    /// Finds the mistakes that opening the ledger and joining the cluster would, without doing either.
    pub fn check_stores(&self) -> Result<(), ConfigError> {
        let config = &self.settings.config;
        let checked = Ledger::check(config.ledger_path().as_deref()).and_then(|()| Cluster::check(&self.settings));
        checked.map_err(|error| config.locate(error))
    }
}

/// Fails if a budget covers a model without a price, since that budget would only seem to hold.
fn load_prices(settings: &Arc<Settings>, index: usize) -> Result<(), ConfigError> {
    let provider = &settings.providers[index];
    let mut prices = Prices::new(settings.clone(), provider.clone());
    prices.load_table(now());
    let unpriced = provider.models.listed.iter().find(|model| matches!(prices.tariff(model, now()), Tariff::Unknown));
    let Some(model) = unpriced.filter(|_| settings.has_budget_over(provider)) else { return Ok(()) };
    let cause = format!("a budget covers `{model}` at `{}`, which has no known price", provider.name);
    let fix = format!("add `[prices.\"{model}\"]` with `input` and `output` in dollars for a million tokens");
    Err(ConfigError::new(format!("provider.{index}.models"), cause).fix(fix))
}
