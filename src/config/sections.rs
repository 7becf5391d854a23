//! The tables of the settings file, other than `[[provider]]`.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use serde::{Deserialize, Deserializer};

use super::units::{duration, parse_duration, size, written};

/// Declares a table with each setting's default beside its meaning.
macro_rules! section {
    ($(#[$doc:meta])* $name:ident { $($(#[$meta:meta])* $field:ident: $type:ty = $default:expr,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, serde::Deserialize)]
        #[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
        #[serde(default, deny_unknown_fields)]
        #[non_exhaustive]
        pub struct $name {
            $($(#[$meta])* pub $field: $type,)*
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: $default,)* }
            }
        }
    };
}
pub(super) use section;

section! {
    /// `[server]`: the HTTP gateway.
    Server {
        /// The address to listen on. Any but loopback needs `api_key_env`.
        #[serde(deserialize_with = "address")]
        #[cfg_attr(feature = "cli", schemars(with = "String"))]
        listen: SocketAddr = (Ipv4Addr::LOCALHOST, 4000).into(),
        /// The largest request body, in bytes.
        #[serde(deserialize_with = "size")]
        #[cfg_attr(feature = "cli", schemars(with = "String"))]
        max_body: usize = 64 << 20,
        /// How long a shutdown waits for running requests, in the library too.
        #[serde(deserialize_with = "duration")]
        #[cfg_attr(feature = "cli", schemars(with = "String"))]
        drain: Duration = Duration::from_mins(10),
        /// Threads that serve requests, in the library too if it is started outside actix; by default one for each core.
        workers: Option<usize> = None,
        /// The variable that holds the key which callers must present.
        api_key_env: Option<String> = None,
        /// The variable that holds the key for `/admin`, which is off without one.
        admin_key_env: Option<String> = None,
        /// Names other than loopback's that `Host` and `Origin` may carry when there is no key.
        allowed_hosts: Vec<String> = Vec::new(),
    }
}

fn address<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SocketAddr, D::Error> {
    let parse = |text: &str| text.trim().to_lowercase().replace("localhost", "127.0.0.1").parse().ok();
    written(deserializer, r#"an address with a port, such as "127.0.0.1:4000""#, parse)
}

section! {
    /// `[timeouts]`. They are long because models think; hangs are found much sooner by probing.
    Timeouts {
        /// Looking up, connecting and the TLS handshake together.
        #[serde(deserialize_with = "duration")]
        #[cfg_attr(feature = "cli", schemars(with = "String"))]
        connect: Duration = Duration::from_secs(5),
        /// One plain attempt, to the end of its reply.
        #[serde(deserialize_with = "duration")]
        #[cfg_attr(feature = "cli", schemars(with = "String"))]
        request: Duration = Duration::from_mins(10),
        /// One streaming attempt, to its first content. Keep-alives do not extend it.
        #[serde(deserialize_with = "duration")]
        #[cfg_attr(feature = "cli", schemars(with = "String"))]
        first_token: Duration = Duration::from_mins(10),
        /// Silence in a stream after its first content, from the provider or from the reader.
        #[serde(deserialize_with = "duration")]
        #[cfg_attr(feature = "cli", schemars(with = "String"))]
        idle: Duration = Duration::from_mins(2),
        /// All attempts and waits of one request, until its answer begins.
        #[serde(deserialize_with = "duration")]
        #[cfg_attr(feature = "cli", schemars(with = "String"))]
        deadline: Duration = Duration::from_mins(20),
    }
}

section! {
    /// `[retry]`: asking a provider that this request has asked before.
    Retry {
        /// No provider is asked again once a request has made this many calls.
        max_attempts: u32 = 6,
        /// The longest first pause. It doubles each round, and the pause is a random part of it.
        #[serde(deserialize_with = "duration")]
        #[cfg_attr(feature = "cli", schemars(with = "String"))]
        base_delay: Duration = Duration::from_millis(500),
        /// Where the doubling stops.
        #[serde(deserialize_with = "duration")]
        #[cfg_attr(feature = "cli", schemars(with = "String"))]
        max_delay: Duration = Duration::from_secs(60),
        /// Repeats allowed for each recent request, on top of ten a second.
        budget: f64 = 0.2,
        /// Whether a request that one provider refuses with 400 or 422 is tried at one other.
        second_opinion: bool = true,
        /// Types of hosted tool that have no side effects, beside the known ones. Requests with them may be repeated.
        read_only_tools: Vec<String> = Vec::new(),
    }
}

section! {
    /// `[breaker]`.
    Breaker {
        /// Faults in a row that open it.
        failure_threshold: u32 = 5,
        /// It also opens when half of at least 20 calls in this time fail.
        #[serde(deserialize_with = "duration")]
        #[cfg_attr(feature = "cli", schemars(with = "String"))]
        window: Duration = Duration::from_secs(60),
        /// Successful trials that close it.
        success_threshold: u32 = 3,
        /// The time until its first probe. It doubles after each failed trial.
        #[serde(deserialize_with = "duration")]
        #[cfg_attr(feature = "cli", schemars(with = "String"))]
        open_for: Duration = Duration::from_secs(1),
        /// Where that doubling stops.
        #[serde(deserialize_with = "duration")]
        #[cfg_attr(feature = "cli", schemars(with = "String"))]
        max_open_for: Duration = Duration::from_secs(30),
    }
}

section! {
    /// `[health]`.
    HealthChecks {
        /// The time between free pings of an idle provider.
        #[serde(deserialize_with = "duration")]
        #[cfg_attr(feature = "cli", schemars(with = "String"))]
        interval: Duration = Duration::from_secs(60),
        /// Whether to spend a few tokens on probes. Without them real requests are the trials, and hangs are not found.
        probe: bool = true,
    }
}

section! {
    /// `[queue]`.
    Queue {
        /// The most requests that may wait for one provider.
        capacity: usize = 20_000,
        /// The most bytes of bodies held at once.
        #[serde(deserialize_with = "size")]
        #[cfg_attr(feature = "cli", schemars(with = "String"))]
        max_buffered: usize = 1 << 30,
        /// The longest that a request waits for a limit or a cooldown.
        #[serde(deserialize_with = "duration")]
        #[cfg_attr(feature = "cli", schemars(with = "String"))]
        max_wait: Duration = Duration::from_secs(65),
        /// How far into an outage of all providers requests still wait for one to return.
        #[serde(deserialize_with = "duration")]
        #[cfg_attr(feature = "cli", schemars(with = "String"))]
        outage_wait: Duration = Duration::from_secs(10),
    }
}

section! {
    /// `[stream]`.
    Stream {
        /// What happens when a stream breaks off after content has gone out.
        on_cut: OnCut = OnCut::Error,
    }
}

/// What happens when a stream breaks off after content has gone out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum OnCut {
    /// The stream ends in an error.
    Error,
    /// The next provider is asked to finish a plain text. Two models then wrote it.
    Continue,
}

section! {
    /// `[routing]`.
    Routing {
        /// How providers of one priority share requests.
        balance: Balance = Balance::Weight,
    }
}

/// How providers of one priority share requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Balance {
    /// At random, in proportion to `weight`.
    Weight,
    /// The quicker of two drawn by weight.
    Latency,
    /// The less busy of two drawn by weight.
    InFlight,
}

section! {
    /// `[hedge]`: a second call for a single late one. Both are paid for.
    Hedge {
        /// When a call counts as late.
        #[cfg_attr(feature = "cli", schemars(with = "String"))]
        after: HedgeAfter = HedgeAfter::Auto,
        /// Hedges allowed for each recent request.
        budget: f64 = 0.1,
    }
}

/// When a call counts as late.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HedgeAfter {
    /// After one and a half times the route's 90th percentile of time to first content.
    Auto,
    /// After this long.
    Fixed(Duration),
}

impl<'de> Deserialize<'de> for HedgeAfter {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        written(deserializer, r#""auto" or a duration such as "2s""#, |text| {
            if text.trim().eq_ignore_ascii_case("auto") {
                Some(Self::Auto)
            } else {
                parse_duration(text).map(Self::Fixed)
            }
        })
    }
}

section! {
    /// `[cache]`.
    Cache {
        /// An answer up to this old is served in place of a wait or an error.
        #[serde(deserialize_with = "duration")]
        #[cfg_attr(feature = "cli", schemars(with = "String"))]
        stale_for: Duration = Duration::ZERO,
        /// An answer up to this old is served without asking a provider.
        #[serde(deserialize_with = "duration")]
        #[cfg_attr(feature = "cli", schemars(with = "String"))]
        fresh_for: Duration = Duration::ZERO,
        /// The most bytes kept.
        #[serde(deserialize_with = "size")]
        #[cfg_attr(feature = "cli", schemars(with = "String"))]
        max_size: usize = 256 << 20,
    }
}

section! {
    /// `[conversations]`: copies of what passes through Responses with `store` on.
    Conversations {
        /// Whether copies are kept.
        keep: bool = true,
        /// How long a conversation is kept after it was last used.
        #[serde(deserialize_with = "duration")]
        #[cfg_attr(feature = "cli", schemars(with = "String"))]
        keep_for: Duration = Duration::from_hours(24),
        /// The most bytes kept. The conversations that were used longest ago go first.
        #[serde(deserialize_with = "size")]
        #[cfg_attr(feature = "cli", schemars(with = "String"))]
        max_size: usize = 128 << 20,
        /// Whether they are kept in `[redis]` in place of memory, so that every replica has them.
        share: bool = false,
    }
}

section! {
    /// `[budget]`.
    Budget {
        /// Dollars for all providers together, for each day in UTC.
        daily_usd: Option<f64> = None,
        /// Dollars for all attempts of one request.
        per_request_usd: Option<f64> = None,
        /// The file that keeps spend across restarts; with any budget, `understudy.ledger` by default.
        ledger: Option<PathBuf> = None,
        /// A JSON file of list prices from the genai-prices project, to use in place of the built-in ones.
        price_table: Option<PathBuf> = None,
    }
}

/// `[prices.MODEL]`, in dollars for a million tokens.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Price {
    /// Prompt tokens.
    pub input: f64,
    /// Answer tokens, reasoning included.
    pub output: f64,
    /// Prompt tokens read from the provider's cache; `input` by default.
    pub cached_input: Option<f64>,
    /// Prompt tokens written to the provider's cache; `input` by default.
    pub cache_write: Option<f64>,
}

impl Price {
    /// A price without cache rates.
    pub fn new(input: f64, output: f64) -> Self {
        Self { input, output, cached_input: None, cache_write: None }
    }
}
