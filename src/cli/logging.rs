//! Where the command's logs and traces go.

use std::{
    io::{self, Write},
    sync::{Arc, OnceLock},
    time::Duration,
};

use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::WithHttpConfig;
use opentelemetry_sdk::{Resource, trace::SdkTracerProvider};
use rustls::{ClientConfig, RootCertStore, crypto::aws_lc_rs};
use tracing::Level;
use tracing_appender::non_blocking::{ErrorCounter, NonBlockingBuilder};
use tracing_subscriber::{EnvFilter, Layer, filter::Targets, fmt, layer::SubscriberExt, util::SubscriberInitExt};

use super::{CommandError, terminal::has_colour};
use crate::telemetry::SPANS;

const MAX_QUEUED_LINES: usize = 4096;
const EXPORT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(super) enum LogFormat {
    Text,
    Json,
}

/// Standard error. When it takes lines again, it logs how many were dropped.
struct Stderr {
    dropped: Arc<OnceLock<ErrorCounter>>,
    reported: usize,
}

impl Write for Stderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        // There is nowhere to report a closed stderr.
        let _ = io::stderr().write_all(line);
        Ok(line.len())
    }

    /// Is called when the queue has run empty.
    fn flush(&mut self) -> io::Result<()> {
        let dropped = self.dropped.get().map_or_default(ErrorCounter::dropped_lines);
        if dropped > self.reported {
            tracing::warn!(lines = dropped - self.reported, "log lines were dropped, since stderr was full");
            self.reported = dropped;
        }
        Ok(())
    }
}

/// Starts logging and tracing. The guard that it returns sends the last lines and spans when dropped.
pub(super) fn start(format: LogFormat) -> Result<impl Sized, CommandError> {
    let filter = EnvFilter::try_from_default_env()
        .unwrap_or_else(|_| EnvFilter::new(format!("warn,understudy=info,{SPANS}=off")));
    // A log reader that has stopped must not stop us, so a thread writes the lines, and a full queue drops them.
    let dropped = Arc::new(OnceLock::new());
    let stderr = Stderr { dropped: dropped.clone(), reported: 0 };
    let (writer, flush) = NonBlockingBuilder::default().buffered_lines_limit(MAX_QUEUED_LINES).finish(stderr);
    dropped.get_or_init(|| writer.error_counter());
    let log = fmt::layer().with_writer(writer).with_target(false);
    let log = if format == LogFormat::Json {
        log.json().flatten_event(true).boxed()
    } else {
        log.with_ansi(has_colour(&io::stderr())).boxed()
    };
    let provider = exporter()?;
    let registry = tracing_subscriber::registry();
    match &provider {
        Some(provider) => {
            let spans = Targets::new().with_target(SPANS, Level::INFO);
            let traces = tracing_opentelemetry::layer().with_tracer(provider.tracer("understudy")).with_filter(spans);
            registry.with(log.with_filter(filter)).with(traces).init();
        }
        // Only a filter on the whole registry keeps unwanted spans from being made at all.
        None => registry.with(log).with(filter).init(),
    }
    let export = std::mem::DropGuard::new(provider, |provider| drop(provider.map(|provider| provider.shutdown())));
    Ok((export, flush))
}

/// OTLP over HTTP, if the standard variables name an endpoint.
fn exporter() -> Result<Option<SdkTracerProvider>, CommandError> {
    let read = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let endpoint = read("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT").or_else(|| read("OTEL_EXPORTER_OTLP_ENDPOINT"));
    let Some(endpoint) =
        endpoint.filter(|_| read("OTEL_SDK_DISABLED").is_none_or(|value| !value.eq_ignore_ascii_case("true")))
    else {
        return Ok(None);
    };
    if !endpoint.starts_with("http://") {
        return Err(CommandError::Usage(
            "the OTLP endpoint must be plain http, as a collector beside the gateway offers".into(),
        ));
    }
    let unusable = |error: &dyn std::fmt::Display| CommandError::Usage(format!("OTLP: {error}"));
    let timeout = read("OTEL_EXPORTER_OTLP_TRACES_TIMEOUT").or_else(|| read("OTEL_EXPORTER_OTLP_TIMEOUT"));
    let timeout = timeout.and_then(|millis| millis.parse().ok()).map_or(EXPORT_TIMEOUT, Duration::from_millis);
    // The exporter's own client would want a process-wide TLS provider, even for plain HTTP.
    let tls =
        ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into()).with_safe_default_protocol_versions();
    let tls =
        tls.map_err(|error| unusable(&error))?.with_root_certificates(RootCertStore::empty()).with_no_client_auth();
    let client = reqwest::blocking::Client::builder().tls_backend_preconfigured(tls).timeout(timeout).build();
    let exporter = opentelemetry_otlp::SpanExporter::builder()
        .with_http()
        .with_http_client(client.map_err(|error| unusable(&error))?)
        .build()
        .map_err(|error| unusable(&error))?;
    let resource =
        Resource::builder().with_service_name(read("OTEL_SERVICE_NAME").unwrap_or("understudy".into())).build();
    Ok(Some(SdkTracerProvider::builder().with_batch_exporter(exporter).with_resource(resource).build()))
}
